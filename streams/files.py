"""Reads records from files as users save them."""

import bz2
import gzip
import lzma
import sys
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple, cast

from straywatch.streams import codec
from straywatch.streams.fields import MAX_RECORD_BYTES

_OPENERS: dict[bytes, Callable[[BufferedReader], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    b"BZh": bz2.open,
}


class Entry(NamedTuple):
    """One parsed item of a file, not yet validated, or why a line could not be parsed."""

    line: int
    item: Any = None
    error: str | None = None


def read_records(path: Path) -> Iterator[Entry]:
    """Yield the items of a JSON Lines file, compressed or not; `-` is standard input. A bad line spoils no other."""
    number = 0
    try:
        with ExitStack() as stack:
            file = cast(BufferedReader, sys.stdin.buffer) if str(path) == "-" else stack.enter_context(path.open("rb"))
            head = file.peek(8)
            for magic, opener in _OPENERS.items():
                if head.startswith(magic):
                    file = stack.enter_context(opener(file))
            for number, (line, size) in enumerate(_lines(file), 1):
                try:
                    codec.check_size(size)
                    for item in codec.split(line) if line else ():
                        yield Entry(number, item)
                except codec.BadRecord as error:
                    yield Entry(number, error=str(error))
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        yield Entry(number + 1, error=f"cannot read any further: {error}")


def _lines(file: BufferedReader) -> Iterator[tuple[bytes, int]]:
    """Each line, stripped, with its size. An overlong line is measured, but never held."""
    while line := file.readline(MAX_RECORD_BYTES + 8):
        skipped, rest = 0, line
        while not rest.endswith(b"\n") and (rest := file.readline(MAX_RECORD_BYTES)):
            skipped += len(rest)
        line = line.removeprefix(BOM_UTF8).strip()
        yield line, len(line) + skipped
