"""Our rule for regressions beside Apache Otava, on the same seeded series. The rates do not depend on load.

Otava pins its own dependencies, so it is installed into a scratch environment. To replay a real series instead,
give ``higher`` or ``lower`` and a file with a JSON list of its values.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from itertools import groupby
from pathlib import Path

from mlfleet.testjobs.history.rule import MetricStatus
from mlfleet.testjobs.matrix.fields import Threshold
from tests.bench._setup import table
from tests.testjobs.nights import NOISES, Nights, replay

OTAVA = "apache-otava==0.8.0"
ALARMS = (MetricStatus.REGRESSED, MetricStatus.DRIFTING)
BELL, BELL_AND_SLOW_HOSTS, _, TWO_LEVELS, *_ = NOISES
#: Reads series as JSON, and prints for each the nights at which Otava, with its defaults, sees a fall begin.
OTAVA_SCRIPT = """
import json, sys
from otava.series import Metric, Series
def falls(values):
    series = Series("test", None, list(range(len(values))), {"m": Metric(1)}, {"m": values}, {})
    return [int(each.index) for each in series.analyze().change_points["m"] if each.forward_change_percent() < 0]
print(json.dumps([falls(values) for values in json.load(sys.stdin)]))
"""


def otava_in(folder):
    uv = Path(sys.executable).with_name("uv")
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, folder], check=True)
    python = Path(folder, "bin", "python")
    subprocess.run([uv, "pip", "install", "--quiet", "--system-certs", "--python", python, OTAVA], check=True)

    def falls(series):
        done = subprocess.run([python, "-c", OTAVA_SCRIPT], input=json.dumps(series), stdout=subprocess.PIPE, text=True)
        done.check_returncode()
        return json.loads(done.stdout)

    return falls


def share(flags):
    return f"{statistics.fmean(flags):.1%}"


def flagged(otava, noise, series, since):
    """Return whether Otava sees each series get worse at one of the nights from ``since`` on."""
    if NOISES[noise][1].better == "lower":
        series = [[10 - value for value in values] for values in series]
    return [any(at >= since for at in falls) for falls in otava(series)]


def steady(otava, trials):
    for noise in NOISES:
        tests = [Nights(noise, seed) for seed in range(trials)]
        statuses = [test.night() for test in tests for _ in range(100)]
        alarms = [f"{1000 * statuses.count(status) / len(statuses):.1f}" for status in ALARMS]
        extra = f"{sum(test.extra_jobs for test in tests) / len(statuses):.1%}"
        theirs = flagged(otava, noise, [test.first_values[:31] for test in tests], 28)
        yield noise, *alarms, extra, f"{1000 * statistics.fmean(theirs):.0f}"


def drops(otava, trials):
    cases = [(noise, 30, drop) for noise in (BELL, BELL_AND_SLOW_HOSTS, TWO_LEVELS) for drop in (5, 10)]
    for noise, earlier, drop in (*cases, (BELL, 5, 10)):
        tests = [Nights(noise, seed, earlier) for seed in range(trials)]
        ours = [[test.is_red(100 - drop) for _ in range(3)] for test in tests]
        first = flagged(otava, noise, [test.first_values[:-2] for test in tests], earlier - 2)
        third = flagged(otava, noise, [test.first_values for test in tests], earlier - 2)
        yield (
            noise,
            earlier,
            f"{drop}%",
            share(red[0] for red in ours),
            share(map(any, ours)),
            share(first),
            share(third),
        )


def drift(otava, trials):
    for noise in (BELL, BELL_AND_SLOW_HOSTS):
        tests = [Nights(noise, seed, 30) for seed in range(trials)]
        months = [[test.night(100 * 0.995**night) in ALARMS for night in range(1, 31)] for test in tests]
        first = statistics.median(month.index(True) + 1 for month in months if any(month))
        theirs = flagged(otava, noise, [test.first_values for test in tests], 28)
        yield noise, share(map(any, months)), first, share(theirs)


def replays(better, values):
    reruns = {"The next nights' values": lambda night, number: min(night + number, len(values) - 1)}
    reruns["The night's own value"] = lambda night, number: night
    for name, rerun in reruns.items():
        red = [found.status is MetricStatus.REGRESSED for found in replay(values, Threshold(better=better), rerun)]
        spans = [list(nights) for is_red, nights in groupby(range(len(red)), red.__getitem__) if is_red]
        yield name, f"{sum(red)} of {len(red)}", ", ".join(f"{span[0]}-{span[-1]}" for span in spans)


def main(trials):
    with tempfile.TemporaryDirectory(prefix="mlfleet-otava-") as scratch:
        otava = otava_in(scratch)
        header = ("No change", "Regressed, in 1,000", "Drifting, in 1,000", "Extra jobs", "Otava, in 1,000")
        table(header, steady(otava, trials))
        header = ("Noise", "Earlier nights", "Drop", "First night", "Within three", "Otava, first", "Otava, third")
        table(header, drops(otava, trials))
        table(("Noise", "Drift reported in 30 nights", "Median night", "By Otava, on night 30"), drift(otava, trials))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        table(("Reruns give", "Red nights", "Which"), replays(sys.argv[1], json.loads(Path(sys.argv[2]).read_text())))
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 500)
