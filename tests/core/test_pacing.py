import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from mlfleet.core.airflow import metrics
from mlfleet.core.clients import pacing
from mlfleet.core.clients.pacing import Pacer
from mlfleet.core.errors import Throttled, WrongRequest


@pytest.fixture
def clock(clock, monkeypatch):
    """It stands still, except while the pacer sleeps."""
    clock.stop_at(datetime.fromtimestamp(1000, UTC))

    async def sleep(seconds):
        clock.advance(seconds)

    monkeypatch.setattr(pacing, "asyncio", SimpleNamespace(sleep=sleep, Lock=asyncio.Lock))
    return clock


async def hammer(pacer, clock, allowed, calls=2000):
    """Call as fast as the pacer lets us. Return the share that was throttled and the rate that got through."""
    began, tokens, filled_at, throttled = clock.time(), allowed, clock.time(), 0
    for _ in range(calls):
        with suppress(Throttled):
            async with pacer.turn():
                clock.advance(0.001)
                tokens, filled_at = min(allowed, tokens + (clock.time() - filled_at) * allowed), clock.time()
                if tokens < 1:
                    throttled += 1
                    raise Throttled("slow down")
                tokens -= 1
    return throttled / calls, (calls - throttled) / (clock.time() - began)


async def test_a_known_limit_is_used_but_never_passed(clock):
    throttled, rate = await hammer(Pacer("toy.read", 5), clock, allowed=5)
    assert throttled == 0
    assert rate > 4.5


@pytest.mark.parametrize("assumed", [None, 20])
async def test_a_lower_limit_is_learned(clock, assumed):
    throttled, rate = await hammer(Pacer("toy.read", assumed), clock, allowed=2)
    assert throttled < 0.02
    assert rate > 1.6


async def test_the_setting_overrides_the_default(monkeypatch):
    monkeypatch.setenv("AIRFLOW__MLFLEET__RATE_LIMITS", "toy.start=1, toy.read=50")
    assert Pacer("toy.read", 5).rate == 50
    monkeypatch.setenv("AIRFLOW__MLFLEET__RATE_LIMITS", "toy.read=fast")
    with pytest.raises(WrongRequest, match="rate_limits"):
        Pacer("toy.read")


async def test_calls_throttles_and_queue_time_reach_airflows_metrics(clock, monkeypatch):
    from airflow.sdk.observability import stats

    sent = []
    for kind in ("incr", "timing"):
        monkeypatch.setattr(stats, kind, lambda name, *_, tags: sent.append((name, tags["call"])))
    assert metrics._stats() is stats
    await hammer(Pacer("toy.read", 50), clock, allowed=1, calls=2)
    assert {name for name, _ in sent} == {"mlfleet.calls", "mlfleet.throttles", "mlfleet.call_queue_time"}
