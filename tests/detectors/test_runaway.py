import pytest

from support.driving import Drive, call, detectors


def primitive(kind, **data):
    return {"actionType": kind, "data": data}


def messages(turns):
    return [primitive(("A2ASend", "A2AReceive")[n % 2], peerAgentId="peer") for n in range(turns)]


@pytest.mark.parametrize(
    ("detector", "steps"),
    [
        ("loop", [call("search", {"q": "same"})] * 8),
        ("loop", [call("open"), call("close")] * 4),
        ("loop", [call("search", {"q": n % 3}) for n in range(30)]),
        ("retries", [call("pay", {"try": n}, None, error="refused") for n in range(8)]),
        ("retries", [call("look", {"n": n}) if n % 2 else call("pay", error="no") for n in range(40)]),
        ("repeats", [call("poll", {"job": 1}, None)] * 8),
        ("repeats", [{"actionType": "ToolInvocation", "tool": "search"}] * 8),
        ("spawn-depth", [primitive("SubAgentSpawn", childAgentId="child", depth=6)]),
        ("spawns", [primitive("SubAgentSpawn", childAgentId="child")] * 200),
        ("ping-pong", messages(20)),
        ("goal-drift", [primitive("GoalDrift", similarity=0.2)]),
    ],
)
def test_a_runaway_alerts_once_in_an_agents_first_session(detector, steps):
    assert detectors(Drive().session(*steps)) == [detector]


@pytest.mark.parametrize(
    "steps",
    [
        pytest.param([call("notify", {"id": n}, "sent") for n in range(500)], id="batch"),
        pytest.param([call("poll", {"job": 1}, {"done": n}) for n in range(500)], id="polling"),
        pytest.param([call("edit", {"line": n}) if n % 2 else call("list") for n in range(200)], id="progress"),
        pytest.param([call("pay", {"n": n}, error="no" if n % 4 else None) for n in range(200)], id="flaky"),
        pytest.param([step for n in range(20) for step in (*messages(6), call("work", {"n": n}))], id="teamwork"),
        pytest.param(
            [call("edit", {"n": n}) if n % 2 else call("test", error="no") for n in range(24)], id="debugging"
        ),
        pytest.param([primitive("GoalDrift", similarity=0.8)], id="refined-goal"),
    ],
)
def test_ordinary_repetition_stays_quiet(steps):
    assert not Drive().session(*steps)


def test_batch_work_without_values_is_soon_taken_as_a_habit():
    drive, blind = Drive(), [{"actionType": "ToolInvocation", "tool": "notify"}] * 12
    assert [bool(drive.session(*blind)) for _ in range(100)] == [True] * 3 + [False] * 97
