"""How sync and suspend scale. The stand-ins share the process, so CPU seconds include theirs."""

import os
import time
from functools import partial

from tests.bench._setup import go_offline, table


def measure(lab, work):
    lab.gce.faults.calls.clear()
    lab.slurmrestd.faults.calls.clear()
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    seconds = [f"{time.perf_counter() - wall:.1f}", f"{time.process_time() - cpu:.1f}"]
    return [*seconds, lab.gce.faults.count(), lab.slurmrestd.faults.count()]


def main():
    go_offline()
    from mlfleet.sandbox.environment import connection_variables
    from tests.slurm.sync_lab import GOING, UP, simulated_lab

    rows = []
    for size in (5_000, 50_000):
        with simulated_lab(lambda connections: os.environ.update(connection_variables(connections))) as lab:
            lab.sync().run()  # Imports and the discovery documents.
            lab.cluster["nodeset"]["cpu"]["node_count_dynamic_max"] = size
            lab.slurm.add_nodes(nodes := f"lab-cpu-[0-{size - 1}]")
            lab.vms(nodes, UP)
            rows.append(["sync, all well", size, *measure(lab, partial(lab.sync(timeout=900).run, 900))])
            if size == 5_000:
                lab.slurm.set_state(nodes, GOING)
                rows.append(["suspend", size, *measure(lab, partial(lab.suspend(nodes, timeout=900).run, 900))])
                assert not lab.gce.vms()
    table(["task", "nodes", "seconds", "CPU seconds", "calls to Google", "calls to Slurm"], rows)


if __name__ == "__main__":
    main()
