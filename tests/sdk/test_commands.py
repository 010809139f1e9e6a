"""`keys`, `verify`, `replay`, and the names of formats."""

import socket
import subprocess
import sys

import orjson
import pytest
from click.testing import CliRunner

import straywatch
from straywatch.cli.main import main
from straywatch.keys import SigningKey


def run(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.exit_code, result.stdout, result.stderr


def chains(*arguments):
    status, out, _ = run("verify", *arguments, "--format", "jsonl")
    return status, [orjson.loads(line)["chain"] for line in out.splitlines()]


def record(session_id="s", **options):
    sw = straywatch.init(sample_rate=1, capture_replay_snapshots=True, **options)
    with sw.session("a", "goal", session_id=session_id):
        sw.trace("first", lambda: "one\x1b")
        sw.trace("second", lambda: "two")
    assert sw.close(60)


@pytest.fixture
def path(tmp_path):
    record(sinks=[straywatch.JsonLinesSink(path := tmp_path / "session.jsonl")])
    return path


def test_keys_are_trusted_rotated_and_revoked(path):
    old = run("keys", "create")[1].strip()
    assert chains(path) == (1, ["untrusted"])
    assert chains(path, "--trust", old.upper()) == (0, ["valid"])
    run("keys", "trust")
    new = run("keys", "rotate")[1].strip()
    record("later", sinks=[straywatch.JsonLinesSink(path)])
    assert chains(path) == (0, ["valid", "valid"])
    run("keys", "revoke", old)
    assert chains(path) == (1, ["untrusted", "valid"])
    assert run("keys", "list")[1] == f"{new}  trusted  own\n"
    assert run("keys", "trust", "../x")[0] == 2


def test_a_configured_signing_key_is_the_one_that_signs_and_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("STRAYWATCH_SIGNING_KEY", SigningKey.new_secret())
    record(sinks=[straywatch.JsonLinesSink(path := tmp_path / "session.jsonl")])
    run("keys", "trust")
    assert chains(path) == (0, ["valid"])
    assert run("keys", "rotate")[0] == 1


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda lines: [b"\xef\xbb\xbf", *(line + b"\r\n" for line in lines)], "valid"),
        (lambda lines: [line.replace(b"two", b"2") for line in lines], "edited"),
        (lambda lines: lines[:1] + lines[2:], "missing"),
        (lambda lines: lines[:2], "cut"),
        (lambda lines: [line.replace(b'"proof":[]', b'"proof":["00"]') for line in lines], "forged"),
        (lambda lines: [line.replace(b'"producer"', b'"x"') for line in lines[:-1]], "unchained"),
    ],
)
def test_verify_tells_the_outcomes_apart(path, change, expected):
    run("keys", "trust")
    path.write_bytes(b"\n".join(change(path.read_bytes().splitlines())))
    assert chains(path) == (int(expected != "valid"), [expected])
    assert run("verify", path)[1].startswith(expected)


def test_an_unreadable_line_is_named_and_fails_the_check(path):
    run("keys", "trust")
    path.write_bytes(b"oops\n" + path.read_bytes())
    status, out, err = run("verify", path)
    assert (status, out[:5]) == (1, "valid")
    assert f"{path}:1: not JSON" in err


def test_replay_steps_through_a_file(path):
    out = run("replay", path)[1]
    assert out.index("[1/2] first") < out.index('"one\\u001b"') < out.index("[2/2] second")
    assert "context" in run("replay", path, "--step", 2)[1]
    assert run("replay", path, "--session", "other")[0] == run("replay", path, "--step", 3)[0] == 1


def test_the_commands_work_on_a_broker(cluster):
    broker = "--broker", cluster.broker
    record(broker=cluster.broker)
    assert chains(*broker) == (1, ["untrusted"])
    run("keys", "trust", *broker)
    assert chains(*broker) == (0, ["valid"])
    run("keys", "revoke", run("keys", "create")[1], *broker)
    assert chains(*broker) == (1, ["untrusted"])
    assert "[2/2] second" in run("replay", *broker, "--session", "s")[1]


@pytest.mark.parametrize("spelling", ["json", "jsonl"])
def test_graph_and_worker_take_either_name_for_json(cluster, spelling):
    assert run("graph", "--broker", cluster.broker, "--format", spelling)[1] == '{"agents":[]}\n'
    with socket.socket() as nowhere:
        nowhere.bind(("127.0.0.1", 0))
        arguments = ["worker", "--broker", f"127.0.0.1:{nowhere.getsockname()[1]}", "--log-format", spelling]
        log = subprocess.run([sys.executable, "-m", "straywatch", *arguments], capture_output=True, check=False).stderr
    assert "cannot reach Kafka" in orjson.loads(log)["message"]
