"""A partition's checkpoints, on a compacted topic.

The log holds a snapshot of every row, then deltas until they outweigh it, then a new snapshot. Each checkpoint is one
transaction: its rows as lines of plain JSON, cut into chunks that fit a record; a manifest; and the group's offsets.
A chunk's key is its number since the snapshot, so compaction drops older generations. Recovery reads from the last
snapshot on, whatever compaction has done, so it takes time for the live state and not for history.
"""

import asyncio
from collections.abc import Iterable, Iterator

import orjson
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.structs import RecordMetadata
from pydantic import BaseModel

from straywatch.agents.tables import Row
from straywatch.streams import kafka
from straywatch.streams.cluster import Cluster, ClusterError
from straywatch.streams.codec import UnknownFormat
from straywatch.streams.topics import Topic

VERSION = 1

_MANIFEST_KEY = b"manifest"
_CHUNK_BYTES = 512 * 1024
_MIN_DELTA_BYTES = 8 * 2**20  # Below this, reading the deltas is quicker than writing snapshots.
_MAX_CHUNKS = 2000


class Manifest(BaseModel):
    """Where a checkpoint's rows are, and the input that they reflect."""

    version: int = VERSION
    positions: dict[Topic, int] = {}
    clock_ms: int = 0
    base: int = 0
    """The offset of the snapshot's first chunk."""
    chunks: int = 0
    snapshot_bytes: int = 0
    delta_bytes: int = 0


def encode_rows(rows: Iterable[Row]) -> bytes:
    """One line a row. JSON holds no raw tab or line feed, so the values need no parsing to be found again."""
    return b"".join([b"%b\t%b\t%b\n" % (table.encode(), orjson.dumps(key), value or b"") for table, key, value in rows])


def decode_rows(data: bytes) -> Iterator[Row]:
    for line in data.split(b"\n")[:-1]:
        table, key, value = line.split(b"\t")
        yield Row(table.decode(), orjson.loads(key), value or None)


class CheckpointLog:
    """The one writer of a partition's checkpoints. Opening it fences every earlier writer."""

    def __init__(self, cluster: Cluster, topic: Topic, partition: int) -> None:
        self._cluster = cluster
        self._log = TopicPartition(cluster.name(topic), partition)
        self._writer = kafka.new_producer(cluster, transactional_id=f"{self._log.topic}-{partition}")
        self.manifest = Manifest()

    @property
    def wants_snapshot(self) -> bool:
        last = self.manifest
        outweighed = last.delta_bytes > max(2 * last.snapshot_bytes, _MIN_DELTA_BYTES)
        return outweighed or not last.chunks or last.chunks > _MAX_CHUNKS + last.snapshot_bytes // _CHUNK_BYTES

    async def open(self) -> Iterator[Row]:
        """Return the saved rows, and set `manifest`."""
        await kafka.start(self._writer, self._cluster)  # Also settles the last owner's transaction, so it comes first.
        async with kafka.connected(kafka.new_reader(self._cluster), self._cluster) as reader:
            end = await self._find_manifest(reader)
            chunks = [
                record.value
                async for batch in kafka.read(reader, {self._log: self.manifest.base}, {self._log: end})
                for record in batch
                if record.value and record.key != _MANIFEST_KEY
            ]
        if len(chunks) != self.manifest.chunks:
            raise ClusterError(f"partition {self._log.partition} of {self._log.topic} has lost part of its checkpoint")
        return decode_rows(b"".join(chunks))

    async def write(self, rows: list[Row], positions: dict[Topic, int], clock_ms: int, *, whole: bool) -> None:
        """Commit a snapshot or a delta. If this raises, the log must be closed and opened again."""
        data, last = encode_rows(rows), self.manifest
        new = last.model_copy(update={"positions": positions, "clock_ms": clock_ms})
        first = 0 if whole else last.chunks
        chunks: list[bytes | None] = [data[at : at + _CHUNK_BYTES] for at in range(0, len(data), _CHUNK_BYTES)]
        new.chunks = first + len(chunks)
        chunks += [None] * (last.chunks - new.chunks)  # The rest of the last generation.

        await self._writer.begin_transaction()
        sent = [await self._send(b"%d" % number, chunk) for number, chunk in enumerate(chunks, first)]
        if whole:
            new.base, new.snapshot_bytes, new.delta_bytes = (await sent[0]).offset, len(data), 0
        else:
            new.delta_bytes += len(data)
        await asyncio.gather(*sent, await self._send(_MANIFEST_KEY, new.model_dump_json().encode()))
        offsets = {TopicPartition(self._cluster.name(t), self._log.partition): at for t, at in positions.items()}
        await self._writer.send_offsets_to_transaction(offsets, self._cluster.group)
        await self._writer.commit_transaction()
        self.manifest = new

    async def close(self) -> None:
        await kafka.stop(self._writer)

    async def _send(self, key: bytes, value: bytes | None) -> asyncio.Future[RecordMetadata]:
        sent: asyncio.Future[RecordMetadata] = await self._writer.send(self._log.topic, value, key, self._log.partition)
        return sent

    async def _find_manifest(self, reader: AIOKafkaConsumer) -> int:
        """Search back from the end for the last committed manifest, and return its offset."""
        first = (await reader.beginning_offsets([self._log]))[self._log]
        end, span = (await reader.end_offsets([self._log]))[self._log], 2
        while end > first:
            start = max(first, end - span)
            batches = kafka.read(reader, {self._log: start}, {self._log: end})
            found = [record async for batch in batches for record in batch if record.key == _MANIFEST_KEY]
            if found:
                if (version := orjson.loads(found[-1].value)["version"]) > VERSION:
                    raise UnknownFormat(f"{self._log.topic} has format {version}, which needs a later Straywatch")
                self.manifest = Manifest.model_validate_json(found[-1].value)
                return int(found[-1].offset)
            end, span = start, 4 * span
        return 0
