"""Finds the records of one session or run, in files or on a broker."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import orjson

from straywatch.streams import codec, kafka
from straywatch.streams.cluster import Cluster
from straywatch.streams.fields import Json, is_fact
from straywatch.streams.files import read_records
from straywatch.streams.topics import Topic


class Source(Protocol):
    """Gives records as their senders wrote them: not validated, and with any repeats."""

    def session(self, session_id: str) -> list[Json]:
        """A session's traces and facts."""

    def facts(self, run_id: str) -> list[Json]:
        """A run's facts, whatever their session."""


class Files:
    """Standard input can be read only once, so what it held is kept."""

    def __init__(self, paths: Sequence[Path], on_problem: Callable[[Path, int, str], None]) -> None:
        self._paths, self._on_problem = paths, on_problem
        self._piped: list[Any] = []
        self._told: set[tuple[Path, int]] = set()

    def session(self, session_id: str) -> list[Json]:
        return _having(self._items(), "sessionId", session_id)

    def facts(self, run_id: str) -> list[Json]:
        return list(filter(is_fact, _having(self._items(), "runId", run_id)))

    def _items(self) -> Iterator[Any]:
        yield from self._piped
        for path in self._paths:
            for entry in read_records(path):
                if entry.error is None:
                    if str(path) == "-":
                        self._piped.append(entry.item)
                    yield entry.item
                elif (path, entry.line) not in self._told:
                    self._told.add((path, entry.line))
                    self._on_problem(path, entry.line, entry.error)


@dataclass(frozen=True)
class Broker:
    """Reads whole topics: Kafka has no index, and another client's partitioner may have put a key anywhere."""

    cluster: Cluster

    def session(self, session_id: str) -> list[Json]:
        return self._search("sessionId", session_id, Topic.TRACES, Topic.FACTS)

    def facts(self, run_id: str) -> list[Json]:
        return list(filter(is_fact, self._search("runId", run_id, Topic.FACTS)))

    def _search(self, key: str, wanted: str, *topics: Topic) -> list[Json]:
        # Most records can be passed over unparsed, unless a sender might spell the id with escapes.
        plain = wanted.isascii() and orjson.dumps(wanted)[1:-1] == wanted.encode()

        async def search() -> list[Json]:
            found: list[Json] = []
            async for batch in kafka.read_topics(self.cluster, *topics):
                for value in filter(None, (record.value for record in batch)):
                    if not plain or wanted.encode() in value or b"\\u00" in value or b"\\/" in value:
                        with suppress(codec.BadRecord):  # The workers have made a dead letter of it.
                            found += _having(codec.split(value), key, wanted)
            return found

        with ThreadPoolExecutor(1) as pool:  # The caller's thread may be running a loop of its own.
            return pool.submit(lambda: asyncio.run(search())).result()


def _having(items: Iterable[Any], key: str, wanted: str) -> list[Json]:
    """An id that was sent as a number counts as its text, as it does in the pipeline."""
    return [item for item in items if type(item) is dict and key in item and str(item[key]) == wanted]
