import asyncio

import orjson
import pytest
from click.testing import CliRunner

import straywatch
from straywatch.cli.main import main
from support.facts import fact, tool, trace
from support.server import serving
from support.waiting import eventually

RECORDS = [
    trace("session.started"),
    fact(1, "RUN_STARTED", workflowId="refund"),
    trace("node.entered", runId="r", nodeId="look", callId="1", timestamp=1001),
    tool("inner", "fetch", parentNodeId="outer", timestamp=1003, input=None),
    tool("outer", "search", parentNodeId="1", timestamp=1002, input=None),
    trace("node.completed", runId="r", nodeId="look", callId="1", timestamp=1004),
    fact(2, "STEP_COMPLETED", "look", callId="1", timestamp=1004),
    trace("node.completed", runId="r", nodeId="pay", timestamp=1005),
    fact(3, "STEP_FAILED", "pay", errorType="Declined", timestamp=1005),
    fact(5, "RUN_FAILED", timestamp=1006),
]
SHOWN = """\
run r  refund  failed  revision 5  at pay  missing 4
session s  a  chain unchained
FACTS                        │ TRACES
                             │ session.started
  1 RUN_STARTED              │
                             │ node.entered look
                             │   search
                             │     fetch
  2 STEP_COMPLETED look      │ node.completed look
  3 STEP_FAILED pay Declined │ node.completed pay
  5 RUN_FAILED               │
false-success: a trace says that `pay` succeeded, but the facts of run r say that it failed
fact-gap: fact 4 of run r never came although later ones did, so its state may be wrong
"""


def show(*arguments, **options):
    return CliRunner().invoke(main, ["show", *map(str, arguments)], catch_exceptions=False, **options)


def lines(records):
    return b"".join(orjson.dumps(record) + b"\n" for record in records)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "records.jsonl").write_bytes(lines(RECORDS))
    return path


@pytest.fixture(params=["files", "broker", "endpoint"])
def source(request, file, tmp_path):
    """The same records in each place, as arguments for a command and for a function."""
    if request.param == "files":
        yield [file], {"files": file}
    elif request.param == "broker":
        broker = request.getfixturevalue("cluster").broker
        assert CliRunner().invoke(main, ["send", str(file), str(file), "--broker", broker]).exit_code == 0
        yield ["--broker", broker], {"broker": broker}
    else:
        with serving(tmp_path / "data") as api:
            api.send_records(RECORDS)
            eventually(lambda: len(api.items("/runs/r/facts")) == 4)
            yield ["--endpoint", api.url], {"endpoint": api.url}


def test_every_source_gives_the_same_state_log_and_picture(source):
    arguments, options = source

    async def inside_a_loop():
        return straywatch.load_state("r", **options)

    state = asyncio.run(inside_a_loop())
    assert (state.status, state.revision, state.current_node_id, state.missing) == ("failed", 5, "pay", [(4, 4)])
    assert [entry.seq for entry in straywatch.read_event_log("r", **options)] == [1, 2, 3, 5]
    assert straywatch.load_state("unknown", **options) is None
    assert show("r", *arguments).stdout == show("s", *arguments).stdout == SHOWN
    assert "there is no session or run unknown" in show("unknown", *arguments).stderr


def test_order_repeats_and_a_windows_editor_change_nothing():
    saved = b"\xef\xbb\xbf" + lines(RECORDS[::-1] + RECORDS).replace(b"\n", b"\r\n\r\n")
    assert show("r", "-", input=saved).stdout == SHOWN


def test_a_bad_record_is_named_and_the_rest_are_shown():
    result = show("s", "-", input=b"{oops\n" + lines([fact("x", "STEP_FAILED"), *RECORDS]))
    assert result.stdout == SHOWN
    assert "-:1: not JSON" in result.stderr
    assert "seq: Input should be a valid integer" in result.stderr


def test_senders_text_cannot_drive_the_terminal_and_a_cycle_ends():
    evil = "x\x1b[2J\ny"
    records = [fact(1, "RUN_STARTED", evil, workflowId=evil), tool("a", evil, parentNodeId="b", agentId=evil)]
    shown = show("s", "-", input=lines([*records, tool("b", parentNodeId="a")])).stdout
    assert ("\x1b" in shown, len(shown.splitlines())) == (False, 6)


def test_jsonl_gives_the_state_and_then_each_line(file):
    state, *rest = map(orjson.loads, show("r", file, "--format", "jsonl").stdout.splitlines())
    assert state["run"]["currentNodeId"] == "pay"
    assert [line["depth"] for line in rest if line["trace"]] == [0, 0, 1, 2, 0, 0]
    assert [line["fact"]["seq"] for line in rest if line["fact"]] == [1, 2, 3, 5]


def test_a_missing_source_is_an_error_and_not_an_unknown_run(tmp_path):
    with pytest.raises(FileNotFoundError):
        straywatch.load_state("r", files=tmp_path / "nothing.jsonl")
    with pytest.raises(ValueError, match="give one of"):
        straywatch.load_state("r")
    with straywatch.init() as sw, pytest.raises(ValueError, match="keeps no facts"):
        sw.load_state("r")
