"""Our rule for regressions beside Apache Otava, on the same seeded series. The rates do not depend on load.

Otava pins its own dependencies, so it is installed into a scratch environment.
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from mlfleet.testjobs.history.rule import MetricStatus, Trend, compare
from mlfleet.testjobs.matrix.fields import Threshold
from tests.bench._setup import table

OTAVA = "apache-otava==0.8.0"
NOISE, SLOW_SHARE, SLOWDOWN = 0.02, 0.03, 0.2
HIGHER = Threshold(better="higher")
ALARMS = (MetricStatus.REGRESSED, MetricStatus.DRIFTING)
#: Reads series as JSON, and prints for each the nights at which Otava, with its defaults, sees a fall begin.
OTAVA_SCRIPT = """
import json, sys
from otava.series import Metric, Series
def falls(values):
    series = Series("test", None, list(range(len(values))), {"m": Metric(1)}, {"m": values}, {})
    return [int(each.index) for each in series.analyze().change_points["m"] if each.forward_change_percent() < 0]
print(json.dumps([falls(values) for values in json.load(sys.stdin)]))
"""


class Nights:
    """One test, run night after night as the DAG would run it."""

    def __init__(self, seed, slow_hosts):
        self._first_jobs, self._reruns = random.Random(f"first {seed}"), random.Random(f"reruns {seed}")
        self._slow_hosts = slow_hosts
        self._earlier = []
        #: All that a tool which cannot run a test again would see.
        self.first_values = []
        self.extra_jobs = 0

    def _job(self, source, level):
        value, slow = source.gauss(level, NOISE * level), source.random() < SLOW_SHARE
        return value * (1 - SLOWDOWN) if slow and self._slow_hosts else value

    def night(self, level=100.0):
        values, trend = [self._job(self._first_jobs, level)], Trend.of(self._earlier)
        while (found := compare(trend, values, HIGHER)).open:
            values.append(self._job(self._reruns, level))
        self._earlier.append((found.value, found.status))
        self.first_values.append(values[0])
        self.extra_jobs += len(values) - 1
        return found.status

    @classmethod
    def after(cls, count, seed, slow_hosts):
        nights = cls(seed, slow_hosts)
        for _ in range(count):
            nights.night()
        return nights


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


def drops(otava, trials):
    for history, drop in ((30, 0), (30, 0.05), (30, 0.1), (30, 0.15), (5, 0), (5, 0.1)):
        for slow in (False, True):
            tests = [Nights.after(history, seed, slow) for seed in range(trials)]
            ours = [test.night(100 * (1 - drop)) in ALARMS for test in tests]
            theirs = [any(at >= history - 2 for at in falls) for falls in otava([each.first_values for each in tests])]
            yield history, f"{drop:.0%}", "yes" if slow else "no", share(ours), share(theirs)


def steady_years(years):
    for slow in (False, True):
        tests = [Nights(seed, slow) for seed in range(years)]
        statuses = [test.night() for test in tests for _ in range(365)]
        alarms = [f"{1000 * statuses.count(status) / len(statuses):.2f}" for status in ALARMS]
        yield (
            "yes" if slow else "no",
            f"{len(statuses):,}",
            *alarms,
            f"{sum(t.extra_jobs for t in tests) / len(statuses):.1%}",
        )


def drift(otava, trials):
    for slow in (False, True):
        tests = [Nights.after(30, seed, slow) for seed in range(trials)]
        months = [[test.night(100 * 0.995**night) in ALARMS for night in range(1, 31)] for test in tests]
        first = statistics.median(month.index(True) + 1 for month in months if any(month))
        theirs = [any(at >= 28 for at in falls) for falls in otava([each.first_values for each in tests])]
        yield "yes" if slow else "no", share(map(any, months)), first, share(theirs)


if __name__ == "__main__":
    trials = int(sys.argv[1]) if sys.argv[1:] else 500
    with tempfile.TemporaryDirectory(prefix="mlfleet-otava-") as scratch:
        otava = otava_in(scratch)
        table(("Earlier nights", "Drop", "Slow hosts", "Flagged by ours", "By Otava"), list(drops(otava, trials)))
        header = ("Slow hosts", "Steady nights", "Regressed, in 1,000", "Drifting, in 1,000", "Extra jobs")
        table(header, list(steady_years(max(trials // 2, 1))))
        header = ("Slow hosts", "Drift reported in 30 nights", "Median night", "By Otava, on night 30")
        table(header, list(drift(otava, trials)))
