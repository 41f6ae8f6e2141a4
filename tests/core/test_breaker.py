import logging
from datetime import UTC, datetime, timedelta

from mlfleet.core.reconcile.breaker import Breaker
from mlfleet.core.text import log_table

NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)


def test_the_pause_starts_at_the_limit_and_doubles_up_to_eight_times():
    breaker, now, lengths = Breaker(), NOON, []
    for _ in range(2):
        breaker = breaker.failed(now, "never joined", pause=60, limit=3)
        assert not breaker.paused(now)
        assert not breaker.on_trial(now)
    for _ in range(6):
        breaker = breaker.failed(now, "never joined", pause=60, limit=3)
        assert breaker.paused(now)
        lengths.append((breaker.until - now).total_seconds())
        now = breaker.until
        assert breaker.on_trial(now)
    assert lengths == [60, 120, 240, 480, 480, 480]


def test_a_batch_that_fails_together_is_one_pause():
    breaker = Breaker()
    for second in range(20):
        breaker = breaker.failed(NOON + timedelta(seconds=second), f"cause {second}", pause=60)
    assert breaker == Breaker(failures=20, pauses=1, until=NOON + timedelta(seconds=60), cause="cause 19")


def test_a_table_is_aligned_and_keeps_each_cell_as_written_on_one_line(caplog):
    with caplog.at_level(logging.INFO, "airflow.task.mlfleet"):
        log_table("Would delete", ["node", "why"], [["1e3", "two\nlines"], ["lab-cpu-007", "100%s"]])
        log_table("Would start", ["node"], [])
    assert caplog.messages == [
        "Would delete:",
        "node         why",
        "1e3          two lines",
        "lab-cpu-007  100%s",
        "Would start: nothing",
    ]
