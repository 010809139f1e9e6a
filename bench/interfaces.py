"""Times the ways in that no other benchmark does. Usage: interfaces.py BROKER

Commands are timed whole, start-up included. Rates are for one CPU second of the command, or of the server.
"""

import os
import subprocess
import sys
import tempfile
import time
import timeit
import uuid
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import median
from subprocess import DEVNULL

import formats_speed
import httpx
import ingest
import orjson

import straywatch
from straywatch.cli.main import main

BROKER, SIZES, EVENTS = sys.argv[1], (1020, 51_000), 51_000


def run(*arguments):
    """Wall and CPU seconds."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "straywatch", *arguments], stdout=DEVNULL, stderr=DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert not status or arguments[0] == "verify", arguments  # The simulated fleet's key is not trusted.
    return time.perf_counter() - began, usage.ru_utime + usage.ru_stime


def starts():
    took = {name: median(run(name, "--help")[0] for _ in range(3)) for name in main.list_commands(None)}
    slowest, whole = max(took, key=took.get), median(run("--help")[0] for _ in range(5))
    print(f"--help {1000 * whole:.0f} ms; each command's {1000 * median(took.values()):.0f} ms", end="")
    print(f", at most {1000 * took[slowest]:.0f} ({slowest})")


def files(folder):
    records = list(islice(ingest.sdk_records(), max(SIZES)))
    for form in ("records", "JSON Lines", "JSON array", "protobuf"):
        for size in SIZES:
            path = Path(folder, f"{form}-{size}")
            if form == "records":
                path.write_bytes(b"\n".join(map(orjson.dumps, records[:size])))
            else:
                formats_speed.write(path, form, size)
            commands = [["scan"], ["send", "--broker", BROKER], *[["verify"]] * (form == "records")]
            timed = {command[0]: run(*command, path) for command in commands}
            figures = (f"{name} {wall_s:.2f} s ({size / cpu_s:,.0f}/s)" for name, (wall_s, cpu_s) in timed.items())
            print(f"{form if form == 'records' else 'OTLP ' + form}, {size:,}:", ", ".join(figures))


def servers():
    spans = formats_speed.spans()
    exports = [formats_speed.otlp.as_protobuf(list(islice(spans, 510))) for _ in range(EVENTS // 510)]
    native = list(ingest.bodies_of(islice(ingest.sdk_records(), EVENTS)))
    for mode, options in (("embedded", []), ("on Kafka", ["--broker", BROKER])):
        for route, kind, bodies in (("traces", "x-protobuf", exports), ("records", "json", native)):
            os.environ["STRAYWATCH_TOPIC_PREFIX"] = f"bench-{uuid.uuid4().hex[:8]}"
            with ingest.server(*options) as (endpoint, process), ThreadPoolExecutor(4) as pool:
                client = httpx.Client(base_url=endpoint.url, headers={"Content-Type": f"application/{kind}"})
                while client.post(f"/v1/{route}", content=bodies[0]).status_code == 503:
                    time.sleep(0.2)
                before = sum(process.cpu_times()[:2])
                for reply in pool.map(lambda body, c=client, r=route: c.post(f"/v1/{r}", content=body), bodies):
                    reply.raise_for_status()
                while process.cpu_percent(0.5) > 10:  # On Kafka, its view is still reading.
                    pass
                print(f"/v1/{route}, {mode}: {EVENTS / (sum(process.cpu_times()[:2]) - before):,.0f}/s")


def wrappers():
    sw = straywatch.init(broker=BROKER)
    reply = straywatch.ModelResponse('{"ok": true}', usage={"input_tokens": 9})
    with sw.session("agent", "Find tide tables"), sw.workflow("flow") as flow:
        agent, numbers = sw.agent("agent", lambda _: reply), iter(range(10**9))
        calls = {
            "trace": lambda: sw.trace("search", dict, input={"page": next(numbers)}),
            "emit": lambda: sw.emit("DecisionPoint", candidates=["a", "b"], chosen="a"),
            "record": lambda: sw.record("llm.call.completed", model="m", usage={"input_tokens": 9}),
            "step": lambda: flow.step("step", dict),
            "capability": lambda: flow.capability("pay", dict, input={"page": next(numbers)}),
            "reason": lambda: flow.reason("judge", lambda _: reply, schema=dict),
            "agent turn": lambda: agent.run("Hello"),
        }
        for name, call in calls.items():
            best_s = min(timeit.repeat(call, lambda: sw.flush(30), number=500, repeat=5))
            print(f"{name}: {best_s / 500 * 1e6:.0f} µs")
    sw.close(30)


with tempfile.TemporaryDirectory() as scratch:
    os.environ |= {"STRAYWATCH_HOME": scratch, "STRAYWATCH_TOPIC_PREFIX": f"bench-{uuid.uuid4().hex[:8]}"}
    starts()
    files(scratch)
    wrappers()
    servers()
