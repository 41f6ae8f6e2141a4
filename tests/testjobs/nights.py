"""Seeded kinds of noise, and one test that runs under the rule night after night."""

import random

from mlfleet.testjobs.history.rule import MetricStatus, Trend, compare
from mlfleet.testjobs.matrix.fields import Threshold

HIGHER, LOWER = Threshold(better="higher"), Threshold(better="lower")


def hosts(noise, slow_share=0.0, slowdown=0.0):
    def job(source, level):
        return source.gauss(level, noise * level) * (1 - slowdown * (source.random() < slow_share))

    return job


def rounded_time(source, level):
    return round(source.gauss(25.5, 0.255) / level, 2)


#: A job's value from a random source and the true level, then the metric's threshold and its printed step.
NOISES = {
    "2% noise": (hosts(0.02), HIGHER, 0),
    "2% noise; 3% of hosts 20% slower": (hosts(0.02, 0.03, 0.2), HIGHER, 0),
    "0.5% noise; 10% of hosts 8% slower": (hosts(0.005, 0.1, 0.08), HIGHER, 0),
    "0.5% noise; 25% of hosts 8% slower": (hosts(0.005, 0.25, 0.08), HIGHER, 0),
    "0.5% noise; 50% of hosts 8% slower": (hosts(0.005, 0.5, 0.08), HIGHER, 0),
    "0.255 s with 1% noise, printed as %.2f": (rounded_time, LOWER, 0.01),
    "A count that is 0 four times in five, else 1": (lambda source, level: float(source.random() < 0.2), LOWER, 1),
    "A long tail of slow jobs, 3% on average": (lambda source, level: level / (1 + source.expovariate(33)), HIGHER, 0),
}


class Nights:
    def __init__(self, noise, seed, earlier=0):
        self._job, self._threshold, self._resolution = NOISES[noise]
        self._first_jobs, self._reruns = random.Random(f"first {seed}"), random.Random(f"reruns {seed}")
        self.trend = Trend()
        #: All that a tool which cannot run a test again would see.
        self.first_values = []
        self.extra_jobs = 0
        for _ in range(earlier):
            self.night()

    def night(self, level=100.0):
        values = [self._job(self._first_jobs, level)]
        while (found := compare(self.trend, values, self._threshold, self._resolution)).open:
            values.append(self._job(self._reruns, level))
        self.trend.add(found)
        self.first_values.append(values[0])
        self.extra_jobs += len(values) - 1
        return found.status

    def is_red(self, level=100.0):
        return self.night(level) is MetricStatus.REGRESSED


def replay(values, threshold=HIGHER, rerun=lambda night, number: night):
    """Return each night's comparison. ``rerun`` picks the night whose value a rerun gives: by default, its own."""
    trend, nights = Trend(), []
    for night, value in enumerate(values):
        jobs = [value]
        while (found := compare(trend, jobs, threshold)).open:
            jobs.append(values[rerun(night, len(jobs))])
        trend.add(found)
        nights.append(found)
    return nights
