"""Work that goes on beside a wait. None of it delays the job's status, and none ends another."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Awaitable, Callable

from mlfleet.core.errors import TryAgain
from mlfleet.core.goal import task_log
from mlfleet.core.lease import Lease, LeaseLost

_RENEW_AGAIN_SECONDS = 5.0


async def repeat(what: str, interval: float, work: Callable[[], Awaitable[None]]) -> None:
    """Do something every ``interval`` until cancelled or refused."""
    while True:
        try:
            await work()
        except TryAgain:
            pass
        except Exception as error:
            task_log.warning("Cannot follow %s; the task goes on without: %s", what, error)
            return
        await asyncio.sleep(interval)


async def hold(lease: Lease) -> str:
    """Renew a lease until it is lost, and return why it was."""
    last_failure = ""
    while True:
        try:
            pause = await lease.renew()
        except LeaseLost as lost:
            return str(lost)
        except Exception as error:
            # A pool that cannot be reached has not taken the ticket back, so the job runs on.
            if last_failure != str(error):
                task_log.warning("Could not renew the ticket, and will try again: %s", error)
            last_failure, pause = str(error), _RENEW_AGAIN_SECONDS * random.uniform(1, 2)
        await asyncio.sleep(pause)
