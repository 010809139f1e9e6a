"""How fast `scan` reads each format, and whether its memory follows the size of the file.

    python bench/formats_speed.py [--spans N] [--keep FOLDER] [--large]

The spans are those of eight-turn runs, with the message history on each model span. Times are the CPU time of the whole
command, start-up included.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from itertools import islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import otlp

TOOLS = ["search", "read", "compare", "check", "write"]
TURNS, BATCH, DISTINCT_BATCHES = 8, 510, 8
LARGE = 18


def spans():
    chance = random.Random(1)
    for trace in range(1, 10**9):
        history = [{"role": "user", "parts": [{"type": "text", "content": f"Look into order {trace} for me"}]}]
        name, begin = f"agent-{trace % 5}", 3 * trace
        for turn in range(TURNS):
            tool, result = chance.choice(TOOLS), f"row {chance.getrandbits(64):x} of the ledger is in order. " * 4
            call = otlp.model(100 + 20 * turn, name) | {"gen_ai.input.messages": json.dumps(history)}
            used = otlp.tool(tool, {"order": trace, "page": turn}, result, name)
            yield otlp.span(10 + 2 * turn, 1, call, at=begin + 2 * turn, trace=trace)
            yield otlp.span(11 + 2 * turn, 1, used, at=begin + 2 * turn + 1, trace=trace)
            history.append({"role": "tool", "parts": [{"type": "tool_call_response", "result": result}]})
        yield otlp.span(1, None, otlp.agent(name), at=begin, ms=2000 * TURNS, trace=trace)


def write(path, form, count):
    """Encoding is slower than scanning, so a few batches are used again and again, under new trace ids."""
    source = spans()
    encode = otlp.as_protobuf if form == "protobuf" else otlp.as_json
    bodies = [encode(list(islice(source, BATCH))) for _ in range(DISTINCT_BATCHES)]
    spell = bytes.fromhex if form == "protobuf" else str.encode
    before, between, after = {"JSON array": (b"[", b",", b"]"), "JSON Lines": (b"", b"\n", b"")}.get(form, (b"",) * 3)
    with path.open("wb") as file:
        for number in range(count // BATCH):
            lap, which = divmod(number, DISTINCT_BATCHES)
            file.write(between if number else before)
            file.write(bodies[which].replace(spell("def0000000000000"), spell(f"def{lap:013x}")))
        file.write(after)
    return count // BATCH * BATCH


def measure(path):
    """Sessions, CPU seconds and peak MiB."""
    command = [sys.executable, "-m", "straywatch", "scan", "--format", "jsonl", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        sessions = sum(1 for _ in process.stdout)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return sessions, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--spans", type=int, default=100_000)
    parser.add_argument("--keep", type=Path, help="Write the files here, and leave them.")
    parser.add_argument("--large", action="store_true", help="Compare a small file with one of over 2 GB.")
    options = parser.parse_args()
    print("| Format | Spans | MiB | Spans a second | Peak MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        usual = [("JSON Lines", 1), ("JSON array", 1), ("protobuf", 1), ("protobuf", 4)]
        for form, times in [("JSON Lines", 2), ("JSON Lines", LARGE)] if options.large else usual:
            path = (options.keep or Path(scratch)) / f"{form.replace(' ', '-')}-{times}"
            count = write(path, form, times * options.spans)
            sessions, seconds, peak = measure(path)
            assert sessions == count // (2 * TURNS + 1)
            print(f"| {form} | {count:,} | {path.stat().st_size >> 20} | {count / seconds:,.0f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
