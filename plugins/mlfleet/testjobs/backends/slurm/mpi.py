"""How many MPI ranks a job's options ask for: one for each GPU, however those are requested."""

from __future__ import annotations

import re

from mlfleet.slurm.jobs.request import Options


def rank_options(options: Options, nodes: int) -> Options:
    if options.keys() & {"ntasks", "ntasks-per-node", "ntasks-per-gpu"}:
        return {}
    gres = (each.removeprefix("gres/").removeprefix("gres:") for each in str(options.get("gres", "")).split(","))
    in_gres = ",".join(each for each in gres if re.match(r"gpu(:|$)", each))
    if on_a_node := _count(str(options.get("gpus-per-node") or in_gres)):
        return {"ntasks-per-node": str(on_a_node)}
    if not (total := _count(str(options.get("gpus", "")))):
        return {"ntasks-per-node": "1"}
    if "gpus-per-task" in options:
        return {"ntasks": str(total // (_count(str(options["gpus-per-task"])) or 1))}
    if total % nodes:
        return {"ntasks-per-gpu": "1"}
    # Left to itself, Slurm may put most of the GPUs on one node.
    kind = str(options["gpus"]).rpartition(":")[0] if "," not in str(options["gpus"]) else ""
    return {"ntasks-per-node": str(total // nodes), "gpus-per-node": f"{kind}:{total // nodes}".lstrip(":")}


def _count(wanted: str) -> int:
    """Add up a list such as ``8``, ``h100:8`` or ``gpu:a100:4,gpu``."""
    ends = (each.rpartition(":")[2].strip() for each in wanted.split(",") if each)
    return sum(int(end) if end.isdecimal() else 1 for end in ends)
