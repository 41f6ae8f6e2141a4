"""Retrying where the loop does not: outside a task, or where starting its pass over would cost too much."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from math import inf
from typing import TypeVar

from tenacity import AsyncRetrying, retry_if_exception_type, wait_random_exponential

from mlfleet.core.errors import TryAgain

T = TypeVar("T")


async def patiently(
    work: Callable[[], Awaitable[T]],
    seconds: float = inf,
    *,
    tries: float = inf,
    pauses: tuple[float, float] = (0.2, 10),
    on: type[Exception] | tuple[type[Exception], ...] = TryAgain,
) -> T:
    """Repeat work after a passing error until the seconds or the tries are used up, then raise the last one.

    :param pauses: the ceilings of the first and of the longest pause. Each is random, and the ceiling doubles.
    """

    async def attempt() -> T:  # Tenacity would not await what a lambda returns.
        return await work()

    return await AsyncRetrying(
        retry=retry_if_exception_type(on),
        wait=wait_random_exponential(*pauses),
        stop=lambda state: state.attempt_number >= tries or (state.seconds_since_start or 0) >= seconds,
        reraise=True,
    )(attempt)
