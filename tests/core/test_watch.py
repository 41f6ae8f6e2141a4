import asyncio

import pytest

from mlfleet.core.clients.watch import ListingFailed, Watcher, next_poll
from mlfleet.core.errors import TryAgain, WrongRequest


class Source:
    def __init__(self, unlisted=(), listing_error=None):
        self.unlisted, self.listing_error = unlisted, listing_error
        self.reads, self.listings = [], []
        self.may_answer = asyncio.Event()
        self.may_answer.set()

    async def read(self, key):
        self.reads.append(key)
        if key == "broken":
            raise WrongRequest("broken")
        return f"read {key}"

    async def listing(self, keys):
        self.listings.append(list(keys))
        await self.may_answer.wait()
        if self.listing_error:
            raise self.listing_error
        return {key: f"listed {key}" for key in keys if key not in self.unlisted}


async def ask(watcher, keys):
    return await asyncio.gather(*map(watcher.read, keys), return_exceptions=True)


async def test_a_lone_waiter_never_lists():
    source = Source()
    assert await Watcher("toy", source).read("a") == "read a"
    assert source.listings == []


async def test_waiters_that_start_apart_share_one_listing_from_the_next_poll():
    source = Source()
    watcher = Watcher("toy", source)

    async def wait(key):
        await next_poll(0.2)
        return await watcher.read(key)

    await next_poll(0.2)
    assert await asyncio.gather(*map(wait, range(1000))) == [f"listed {key}" for key in range(1000)]
    assert (len(source.listings), source.reads) == (1, [])


async def test_what_the_listing_leaves_out_is_read_directly_and_fails_alone():
    source = Source(unlisted={"ended", "broken"})
    listed, ended, broken = await ask(Watcher("toy", source), ["a", "ended", "broken"])
    assert (listed, ended, type(broken)) == ("listed a", "read ended", WrongRequest)


async def test_a_cancelled_waiter_takes_no_one_with_it():
    source = Source()
    source.may_answer.clear()
    watcher = Watcher("toy", source)
    first, second = (asyncio.create_task(watcher.read(key)) for key in "ab")
    while not source.listings:  # noqa: ASYNC110
        await asyncio.sleep(0.005)
    first.cancel()
    source.may_answer.set()
    assert await second == "listed b"


@pytest.mark.parametrize(("error", "failed_polls"), [(TryAgain("away"), 2), (WrongRequest("denied"), 0)])
async def test_a_failing_listing_gives_way_to_direct_reads(error, failed_polls):
    source = Source(listing_error=error)
    watcher = Watcher("toy", source)
    for _ in range(failed_polls):
        assert [type(answer) for answer in await ask(watcher, "ab")] == [ListingFailed] * 2
    for _ in range(2):
        assert await ask(watcher, "ab") == ["read a", "read b"]
    assert len(source.listings) == failed_polls + 1
