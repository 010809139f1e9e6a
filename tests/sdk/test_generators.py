import asyncio
import gc

import pytest

from support.sdk import verdict


def test_a_generator_stays_lazy_closes_once_and_keeps_its_consumer_outside(dev):
    made = []

    @dev.sw.trace
    def numbers():
        for number in range(100):
            made.append(dev.sw.trace("inner", lambda: None)[1])
            yield number

    stream = numbers()
    assert not made
    for number in stream:
        dev.sw.trace("consumer", lambda: None)
        if number == 1:
            break
    del stream
    gc.collect()
    *others, call = dev.calls()
    assert (call["tool"], call["output"], "errorType" in call) == ("numbers", [0, 1], False)
    assert [other.get("parentNodeId") for other in others] == [call["nodeId"], None] * 2


def test_a_generator_keeps_send_throw_and_return(dev):
    def echo():
        try:
            yield (yield 0)
        except ValueError:
            yield "caught"
        return "end"

    stream, event = dev.sw.trace("echo", echo)
    assert [next(stream), stream.send(5), stream.throw(ValueError())] == [0, 5, "caught"]
    with pytest.raises(StopIteration, match="end"):
        next(stream)
    assert dev.calls()[0]["hash"] == event.hash


def test_async_generators_cover_breaks_and_cancellation(dev):
    @dev.sw.trace
    async def tokens(pause):
        for token in "abc":
            yield token
            await asyncio.sleep(pause)

    async def drain(pause):
        return [token async for token in tokens(pause)]

    async def main():
        assert await drain(0) == list("abc")
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(drain(60), 0.05)
        async for _ in tokens(0):
            break

    asyncio.run(main())
    outcomes = [call.get("output") or call["errorType"] for call in dev.calls()]
    assert outcomes == [list("abc"), "CancelledError", ["a"]]


def test_an_async_generator_left_open_is_cleaned_up_once_and_quietly(dev, caplog):
    cleaned, kept = [], []

    @dev.sw.trace
    async def tokens():
        try:
            yield "a"
        finally:
            await asyncio.sleep(0.01)
            cleaned.append(True)

    async def main():
        kept.append(tokens())
        await anext(kept[0])

    asyncio.run(main())
    assert (cleaned, caplog.text, dev.calls()[0]["output"]) == ([True], "", ["a"])


def test_a_generator_that_is_dropped_unstarted_still_ends_its_event(dev):
    dev.sw.trace("unread", lambda: (n for n in range(3)))
    assert [call["tool"] for call in dev.calls()] == ["unread"]


def test_a_generator_that_outlives_a_session_does_not_bring_it_back(dev):
    def stream():
        with dev.sw.session("inner"):
            yield

    with dev.sw.session("outer"):
        next(items := stream())
    items.close()
    assert dev.sw.trace("later", lambda: 1)[1].agent_id == "agent"


def test_a_generator_that_is_still_held_at_the_end_is_recorded_once(recorder):
    prod = recorder(capture_replay_snapshots=True)

    @prod.sw.trace
    def pages():
        yield from "abc"

    next(held := pages())
    prod.sw.close(30)
    held.close()
    assert [call["output"] for call in prod.calls()] == [["a"]]
    assert verdict(prod.records()) == "valid"
