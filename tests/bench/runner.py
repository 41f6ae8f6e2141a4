"""What the runner costs a job: the time that it adds, and how much it slows a script that prints a great deal.

Each side's output goes to a pipe that ``cat`` reads, as a container's does. The medians of alternating runs.
"""

import statistics
import subprocess
import sys
import time

from mlfleet.testjobs import runner
from tests.bench._setup import go_offline, table

RUNS, SECONDS, LINES_A_SECOND = 9, 3, 10_000
# Its work is fixed, so whatever holds it up shows in its own time.
CHATTY = """
import sys, time
steps, work = int(sys.argv[2]), int(sys.argv[4])
began = time.perf_counter()
for step in range(steps):
    print(f"step {step} loss={sum(range(work)) % 997 / 997:.4f} lr=0.0003 tokens_per_second=123456.7")
open("seconds", "w").write(str(time.perf_counter() - began))
"""


def run(folder, script, hyperparameters, *, with_runner):
    (folder / "settings").write_text(runner.Settings(script=script, hyperparameters=hyperparameters).document())
    command = [sys.executable, "-u", script, *runner.arguments(hyperparameters)]
    if with_runner:
        command = [sys.executable, runner.PROGRAM, runner.SETTINGS_OPTION, "settings"]
    began = time.perf_counter()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as log:
        subprocess.run(command, cwd=folder, stdout=log.stdin, check=True)
    return time.perf_counter() - began


def chatty_seconds(folder, steps, work, *, with_runner=False):
    run(folder, "chatty.py", {"steps": steps, "work": work}, with_runner=with_runner)
    return float((folder / "seconds").read_text())


def medians(measure):
    pairs = [(measure(with_runner=False), measure(with_runner=True)) for _ in range(RUNS)]
    return [statistics.median(side) for side in zip(*pairs, strict=True)]


if __name__ == "__main__":
    folder = go_offline()
    (folder / "empty.py").touch()
    (folder / "chatty.py").write_text(CHATTY)
    work = 3000
    for _ in range(3):
        work = round(work / chatty_seconds(folder, LINES_A_SECOND, work))
    steps = SECONDS * LINES_A_SECOND
    alone, under = medians(lambda **how: run(folder, "empty.py", {}, **how))
    rows = [("An empty script", f"{alone:.2f}", f"{under:.2f}", f"{under - alone:.2f} s", under - alone < 1)]
    alone, under = medians(lambda **how: chatty_seconds(folder, steps, work, **how))
    title = f"{steps / alone:,.0f} lines a second"
    rows.append((title, f"{alone:.2f}", f"{under:.2f}", f"{under / alone - 1:+.1%}", under / alone < 1.02))
    header = ("Script", "Alone, s", "Under the runner, s", "Added", "Under 1 s, and 2%")
    table(header, [(*row[:-1], "met" if row[-1] else "MISSED") for row in rows])
