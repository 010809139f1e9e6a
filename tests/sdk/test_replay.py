import asyncio

import pytest

from straywatch.replay import Recording, ReplayError


def shop(sw, effects):
    @sw.trace
    def price(item):
        effects.append("price")
        return 5

    @sw.trace
    def buy(item):
        effects.append("buy")
        return "bought"

    def agent():
        with sw.session("shop"):
            try:
                return buy("tea") if price("tea") < 10 else sw.trace("haggle", lambda: effects.append("haggle"))
            except Exception:
                return "gave up"

    return agent


@pytest.fixture
def recorded(dev):
    effects = []
    agent = shop(dev.sw, effects)
    agent()
    effects.clear()
    before = dev.records()
    yield lambda override=None: Recording(before).rerun(dev.sw, agent, override)
    assert not effects
    assert dev.records() == before


def test_a_rerun_repeats_the_session_without_running_or_sending_anything(recorded):
    rerun = recorded()
    assert (rerun.result, rerun.divergence, len(rerun.steps)) == ("bought", None, 2)


def test_an_override_shows_where_the_agent_diverges(recorded):
    assert str(recorded({1: 50}).divergence) == 'at step 2 the agent called haggle(null), not buy({"item":"tea"})'


def test_an_override_may_be_an_exception(recorded):
    rerun = recorded({1: TimeoutError()})
    assert (rerun.result, rerun.divergence.tool, rerun.divergence.expected.tool) == ("gave up", None, "buy")


def test_only_the_calls_around_an_override_run(dev):
    async def inner():
        return 1

    @dev.sw.trace
    async def outer():
        return (await dev.sw.trace("inner", inner))[0] + 1

    asyncio.run(outer())
    recording = Recording(dev.records())
    assert [step.tool for step in asyncio.run(recording.arerun(dev.sw, outer)).steps] == ["outer"]
    assert asyncio.run(recording.arerun(dev.sw, outer, {1: 41})).result == 42


def test_recorded_errors_and_streams_come_back(dev):
    @dev.sw.trace
    def words():
        yield from "ab"

    def agent():
        try:
            dev.sw.trace("t", lambda: {}["k"])
        except KeyError:
            return list(words())

    agent()
    assert Recording(dev.records()).rerun(dev.sw, agent).result == ["a", "b"]


def test_what_cannot_be_replayed_is_refused(dev, prod):
    def agent(sw):
        with sw.trace("block"):
            pass

    for found, why in [(dev, "`with` block"), (prod, "without values")]:
        agent(found.sw)
        with pytest.raises(ReplayError, match=why):
            Recording(found.records()).rerun(dev.sw, lambda: agent(dev.sw))


@pytest.mark.parametrize(
    ("context", "expected"), [("full", [0, 1, 2]), ({"type": "last"}, [2]), ({"type": "window", "size": 2}, [1, 2])]
)
def test_snapshots_hold_the_context_asked_for(recorder, context, expected):
    found = recorder(capture_replay_snapshots=True, replay_context=context)
    for n in range(4):
        found.sw.trace("t", int, input=n)
    assert [step["input"] for step in Recording(found.records()).steps[-1].context] == expected


def test_a_full_snapshot_is_bounded_and_says_what_it_leaves_out(recorder):
    found = recorder(capture_replay_snapshots=True, replay_context="full", max_value_bytes=200)
    for n in range(20):
        found.sw.trace("t", int, input=n)
    snapshot = found.calls()[-1]["snapshot"]
    assert 0 < len(snapshot["context"]) == 19 - snapshot["omitted"] < 19


def test_no_tool_runs_again_under_an_attached_token(dev):
    ran = []

    def agent():
        with dev.sw.attach(dev.sw.handoff()):
            return dev.sw.trace("pay", lambda: ran.append(1) or "paid")[0]

    with dev.sw.session("a"):
        agent()
    assert Recording(dev.records()).rerun(dev.sw, agent).result == "paid"
    assert ran == [1]


def test_numbers_saved_as_text_keep_the_order_and_nonsense_is_named(dev):
    for number in range(12):
        dev.sw.trace(f"t{number}", int)
    calls = [call | {"chainSeq": str(call["chainSeq"]), "durationMs": "0.5"} for call in reversed(dev.calls())]
    assert [step.tool for step in Recording(calls).steps] == [f"t{number}" for number in range(12)]
    with pytest.raises(ReplayError, match="chainSeq"):
        Recording([calls[0] | {"chainSeq": "first"}])
