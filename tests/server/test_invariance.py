"""Requests are made as the Invariance SDK makes them, and hashed by Node, as it hashes them."""

import json
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import Clock, serving
from support.waiting import eventually

SENDER = """
const { createHash } = require("node:crypto");
const sorted = (v) =>
  Array.isArray(v) ? `[${v.map(sorted)}]`
  : v && typeof v === "object" ? `{${Object.keys(v).sort().map((k) => `${JSON.stringify(k)}:${sorted(v[k])}`)}}`
  : JSON.stringify(v ?? null);
const last = {};
let count = 0;
function trace(sessionId, input, output, { agentId = "researcher", error, previousHash } = {}) {
  const event = {
    nodeId: `node${++count}`, sessionId, parentNodeId: undefined, agentId, actionType: "ToolInvocation", input, output,
    error, timestamp: 1800000000000 + count, previousHash: previousHash ?? last[sessionId] ?? "0",
  };
  const hash = (last[sessionId] = createHash("sha256").update(sorted(event)).digest("hex"));
  const extra = { durationMs: 3, metadata: { depth: 0, tokenCost: 10 }, node_id: event.nodeId };
  console.log(JSON.stringify({ ...event, hash, ...extra }));
}
trace("plain", { city: "Oban" }, { tide: "high" });
trace("plain", { port: "Mull" }, undefined, { error: "no ferry" });
trace("plain", { port: "Iona" }, { sails: true });
trace("odd", { big: 1e21, small: 1e-7, wide: 2 ** 70, exact: 2 ** 60, "\\u{1F30A}": 1, "\\uFFFF": 2 }, "half \\ud83c");
trace("large", { url: "atlas" }, "map ".repeat(500000));
trace("dated", { on: new Date(0) }, {});
for (const n of [1, 2]) trace("forked", { n }, { n }, { previousHash: "0" });
for (const agentId of ["left", "right"]) trace("default", { n: 1 }, { n: 1 }, { agentId });
"""


@pytest.fixture(scope="module")
def bodies(missing):
    """The requests of each session."""
    if not shutil.which("node"):
        missing("needs Node.js")
    sessions = {}
    for line in subprocess.run(["node", "-e", SENDER], capture_output=True, check=True).stdout.splitlines():
        sessions.setdefault(json.loads(line)["sessionId"], []).append(line)
    return sessions


def post_all(api, events=(), behaviours=()):
    requests = [("behaviors", json.dumps(one)) for one in behaviours] + [("events", body) for body in events]
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(lambda one: api.post(f"/trace/{one[0]}", content=one[1]).raise_for_status(), requests))


def naming(node_id, tool):
    return {"type": "ToolInvocation", "data": {"nodeId": node_id, "node_id": node_id, "tool": tool, "latencyMs": 3}}


def test_honest_traffic_verifies_where_it_can_and_never_alerts(api, bodies):
    post_all(api, [body for session in bodies.values() for body in session])

    proofs = {name: api.read(f"/trace/verify/{name}") for name in bodies}

    assert {name for name, proof in proofs.items() if not proof["valid"]} == {"dated"}
    assert not any("tamperedNodes" in proof for proof in proofs.values())
    assert proofs["dated"]["unverifiableNodes"] == ["node6"]
    assert [link["nodeId"] for link in proofs["plain"]["chain"]] == ["node1", "node2", "node3"]
    assert api.items("/alerts") == []


def test_an_edited_copy_does_not_verify_and_neither_does_a_gap(api, bodies):
    post_all(api, bodies["plain"][::2])
    with_gap = api.read("/trace/verify/plain")
    post_all(api, [bodies["plain"][1], bodies["plain"][0].replace(b"high", b"low")])
    edited = api.read("/trace/verify/plain")

    assert (with_gap["valid"], with_gap.get("tamperedNodes")) == (False, None)
    assert (edited["valid"], edited["tamperedNodes"]) == (False, ["node1"])


def test_emits_that_come_with_their_event_reach_the_behaviour_graph(tmp_path, bodies, monkeypatch):
    monkeypatch.setattr("straywatch.server.invariance.joining.HOLD_S", 2)
    spawn = {"type": "SubAgentSpawn", "data": {"parentNodeId": "node1", "childAgentId": "skipper", "depth": 1}}
    with serving(tmp_path, clock=(clock := Clock())) as api:
        post_all(api, bodies["plain"][:1], [naming("node1", "tides"), spawn])
        clock.ahead_ms += 6000

        eventually(lambda: '"spawn skipper"' in api.get("/agents/researcher/graph?format=dot").text)

        session = api.read("/sessions/plain")
        assert (session["tools"], session["steps"], session["inputTokens"]) == (["tides"], 2, 10)


def test_emits_that_come_long_before_or_after_are_joined_when_read(api, bodies):
    post_all(api, behaviours=[{"type": "GoalDrift", "data": {"nodeId": "node1", "originalGoal": "private words"}}])
    post_all(api, bodies["plain"])
    post_all(api, behaviours=[naming("node2", "ferries")])

    timeline = api.read("/trace/sessions/plain/replay")["timeline"]

    assert [(step["tool"], step["error"]) for step in timeline] == [
        ("unnamed(city)", None), ("ferries", "error"), ("unnamed(port)", None),
    ]  # fmt: skip
    assert api.items("/sessions/plain/events")[0]["primitives"] == [
        {"type": "GoalDrift", "nodeId": "node1", "data": {"nodeId": "node1"}}
    ]


def test_agents_that_share_the_default_session_are_told_apart(api, bodies):
    post_all(api, bodies["default"] * 2)

    sessions = api.items("/sessions", conversationId="default")

    assert sorted((one["agentId"], one["steps"]) for one in sessions) == [("left", 1), ("right", 1)]
    assert len(api.read("/trace/sessions/default/nodes")["nodes"]) == 2


@pytest.mark.parametrize("keep_values", [False, True])
def test_a_snapshot_exists_only_if_values_are_kept(tmp_path, bodies, keep_values):
    with serving(tmp_path, keep_values=keep_values) as api:
        post_all(api, bodies["plain"])

        reply = api.get("/trace/nodes/node1/snapshot")

        assert api.read("/trace/sessions/plain/replay")["timeline"][0]["hasSnapshot"] is keep_values
        assert ("Oban" in reply.text, reply.status_code) == ((True, 200) if keep_values else (False, 404))


@pytest.mark.parametrize("route", ["events", "behaviors"])
@pytest.mark.parametrize("body", [b"", b"[]", b'{"actionType": "Dance"}', b'{"type": "x.y", "data": {}}', b"[" * 5000])
def test_a_bad_request_is_told_why(api, route, body):
    reply = api.post(f"/trace/{route}", content=body)

    assert reply.status_code == 400
    assert reply.json()["message"]
