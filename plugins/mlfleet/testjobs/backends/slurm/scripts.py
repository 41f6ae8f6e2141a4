"""What starts the runner on a job's nodes, with the variables of SageMaker's training toolkit. Everything is pure."""

from __future__ import annotations

import json
import re
from shlex import join, quote

from mlfleet.testjobs import runner
from mlfleet.testjobs.backends.slurm.model import CODE, DATA, HOST_SCRIPT, HOSTS, LOGS, RUNNER_SETTINGS, SlurmTest

# The batch script, on the first node. What an earlier run left is no evidence about this one.
# Each script ends with exec, so that no shell stands between a signal and the runner.
_BATCH = """#!/bin/sh
cd {folder} && rm -rf {hosts} {logs} && mkdir -m 700 {hosts} {logs} || exit
if [ "$SLURM_JOB_NUM_NODES" = 1 ]; then
  nodes=$SLURM_JOB_NODELIST MASTER_ADDR=127.0.0.1
else
  nodes=$(scontrol show hostnames "$SLURM_JOB_NODELIST") || exit
  MASTER_ADDR=$(sinfo --noheader --format=%o --nodes="$(echo "$nodes" | head -n 1)" | head -n 1)
fi
export SM_HOSTS="[$(printf '"%s",' $nodes | sed 's/,$//')]" MASTER_ADDR MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
exec {launcher} sh {host_script}
"""
# On each node, or for MPI in each rank.
_HOST = """#!/bin/sh
trap '' USR1 USR2
folder={folder}
host=$folder/{hosts}/${{SLURM_NODEID:-0}} packages=$folder/{logs}/${{SLURM_PROCID:-0}}.packages
mkdir -p "$host/model" "$host/output/data" "$host/output/intermediate" && cd "$folder/{code}" || exit
export SM_MODEL_DIR="$host/model" SM_OUTPUT_DIR="$host/output" SM_OUTPUT_DATA_DIR="$host/output/data"
export SM_OUTPUT_INTERMEDIATE_DIR="$host/output/intermediate" SM_CURRENT_HOST="$SLURMD_NODENAME" PYTHONUNBUFFERED=1
export SM_NUM_CPUS="${{SLURM_CPUS_ON_NODE:-1}}" SM_NUM_GPUS="${{SLURM_GPUS_ON_NODE:-0}}"
where="\\"current_host\\":\\"$SM_CURRENT_HOST\\",\\"hosts\\":$SM_HOSTS"
export SM_RESOURCE_CONFIG="{{$where}}"
export SM_TRAINING_ENV="{{$where,\\"num_cpus\\":$SM_NUM_CPUS,\\"num_gpus\\":$SM_NUM_GPUS,"{summary}
if [ -f requirements.txt ] && ! python3 -m pip install --dry-run --no-index -r requirements.txt >/dev/null 2>&1; then
  python3 -m pip install --target "$packages" -r requirements.txt || exit
  export PYTHONPATH="$packages${{PYTHONPATH:+:$PYTHONPATH}}"
fi
{start}
"""
_ALONE = 'exec sh "$folder/{starter}" {arguments}'
# torchrun would die of a warning signal, and never passes one on. So it ignores them, and its ranks get them from here.
_TORCHRUN = """command -v torchrun >/dev/null || {{ echo "mlfleet: there is no torchrun on PATH" >&2; exit 127; }}
torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc_per_node "$((SM_NUM_GPUS ? SM_NUM_GPUS : 1))" \\
  --node_rank "${{SLURM_NODEID:-0}}" --master_addr "$MASTER_ADDR" --master_port "$MASTER_PORT" \\
  "$folder/{program}" {arguments} &
launcher=$!
for signal in USR1 USR2; do
  trap "again=1; kill -s $signal \\$(cat /proc/$launcher/task/*/children) 2>/dev/null" $signal
done
trap 'again=1; kill $launcher 2>/dev/null' TERM INT HUP
again=1 status=129
while [ "$again" ] && [ $status -gt 128 ]; do
  again=
  wait $launcher
  status=$?
done
exit $status"""


def batch_script(test: SlurmTest, folder: str) -> str:
    paths = {"folder": quote(folder), "host_script": quote(f"{folder}/{HOST_SCRIPT}")}
    return _BATCH.format(**paths, hosts=HOSTS, logs=LOGS, launcher=join(_srun(test, folder)))


def host_script(test: SlurmTest, folder: str) -> str:
    summary = _places(folder) | {"job_name": test.name, "channel_input_dirs": _channels(test, folder)}
    start = (_TORCHRUN if test.distribution == "torchrun" else _ALONE).format(
        starter=runner.STARTER.name,
        program=runner.PROGRAM.name,
        arguments=f'{runner.SETTINGS_OPTION} "$folder/{RUNNER_SETTINGS}"',
    )
    return _HOST.format(
        folder=quote(folder), hosts=HOSTS, logs=LOGS, code=CODE, summary=quote(json.dumps(summary)[1:]), start=start
    )


def runner_settings(test: SlurmTest, folder: str) -> runner.Settings:
    channels = _channels(test, folder)
    variables = {
        **_places(folder),
        "channels": json.dumps(sorted(channels), separators=(",", ":")),
        **{f"channel_{name}": path for name, path in channels.items()},
    }
    return runner.Settings(
        script=test.program,
        distribution=test.distribution,
        silence_timeout=test.silence_timeout,
        unpacks_model=test.unpacks_model,
        hyperparameters=runner.decoded(test.hyperparameters),
        variables={f"SM_{name.upper()}": str(value) for name, value in variables.items()},
        folder=f"{folder}/{LOGS}",
    )


def _places(folder: str) -> dict[str, object]:
    return {"module_dir": f"{folder}/{CODE}", "input_dir": f"{folder}/input", "log_level": 20}


def _channels(test: SlurmTest, folder: str) -> dict[str, str]:
    return {name: at if at.startswith("/") else f"{folder}/{DATA}/{name}" for name, at in test.channels.items()}


def _srun(test: SlurmTest, folder: str) -> list[str]:
    # Without "B:", Slurm sends the option's signal only to what srun started.
    signals_steps = "signal" in test.options and not re.match("R?BR?:", str(test.options["signal"]), re.IGNORECASE)
    if test.nodes == 1 and not (test.image or test.distribution == "mpi" or signals_steps):
        return []
    command = ["srun", "--export=ALL", "--kill-on-bad-exit=1"]
    if test.distribution != "mpi":
        command += [f"--nodes={test.nodes}", f"--ntasks={test.nodes}", "--ntasks-per-node=1", "--cpu-bind=none"]
    if test.image:
        mounts = [folder, *(place for place in test.channels.values() if place.startswith("/"))]
        command += [f"--container-image={_for_enroot(test.image)}"]
        command += ["--container-mounts=" + ",".join(f"{path}:{path}" for path in dict.fromkeys(mounts))]
        # Otherwise the image's own value of a variable wins.
        command += [f"--container-env={','.join(test.environment)}"] if test.environment else []
    return command


def _for_enroot(image: str) -> str:
    """Enroot parts a registry from its repository with #, and knows Docker Hub only by its API's host."""
    if image.startswith(("/", "./")) or image.endswith(".sqsh") or "://" in image:
        return image
    # Enroot 3 would take what stands before an @ for a user's name. Every version takes a digest as a tag.
    image = re.sub(r"(:[\w.-]+)?@(?=sha256:)", ":", image)
    name = re.sub(r"^(index\.|registry-1\.)?docker\.io[/#]", "", image)
    if "#" in name:
        return name
    if re.match(r"(localhost|[\w-]+(?:[.:][\w-]+)+)/", name):
        return name.replace("/", "#", 1)
    return f"registry-1.docker.io#{name if '/' in name else f'library/{name}'}"
