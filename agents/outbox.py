"""Delivers the stages' outputs to their topics."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import cast
from zlib import crc32

from msgspec.structs import replace

from straywatch.agents.stage import Outputs
from straywatch.streams import batches, codec, kafka
from straywatch.streams.cluster import Cluster
from straywatch.streams.fields import MAX_RECORD_BYTES
from straywatch.streams.steps import Step
from straywatch.streams.topics import Topic

logger = logging.getLogger(__name__)

_MAX_HELD_RESULTS = 20_000
_MAX_UNDELIVERED = 5000
_MAX_UNDELIVERED_LETTERS = 100  # Each can hold 128 KiB.


def route_steps(steps: list[Step], partitions: int, shards: Mapping[str, int]) -> dict[int, list[Step]]:
    """Each step goes to its agent's partition, and a clock to all. An agent's shards are neighbouring partitions."""
    routed: dict[int, list[Step]] = defaultdict(list)
    for step in steps:
        if step.kind == "clock":
            for partition in range(partitions):
                routed[partition].append(step)
            continue
        partition = kafka.partition_for(step.agent_id, partitions)
        if shards and (count := shards.get(step.agent_id)):
            partition = (partition + crc32(step.session_id.encode()) % count) % partitions
        routed[partition].append(step)
    return routed


def pack_steps(steps: list[Step]) -> Iterator[bytes]:
    """A step too large for any record still counts: it goes without its detail."""
    for value in batches.pack(steps):
        if len(value) > MAX_RECORD_BYTES:
            (step,) = batches.read_steps(value)
            yield from batches.pack([replace(cast(Step, step), detail=None)])
        else:
            yield value


class Outbox:
    """Stages append to `out`. Once a delivery has failed, every later one fails too, so no checkpoint can cover it."""

    def __init__(self, cluster: Cluster, partitions: int, shards: Mapping[str, int]) -> None:
        self.out = Outputs()
        self.producer = kafka.new_producer(cluster, compression_type=None)  # So that any consumer can read alerts.
        self._cluster, self._partitions, self._shards = cluster, partitions, shards
        self._lock = asyncio.Lock()
        self._failed = False

    @property
    def full(self) -> bool:
        """Whether input should wait for a delivery."""
        out = self.out
        return (
            len(out.steps) + len(out.alerts) + len(out.incidents) > _MAX_UNDELIVERED
            or len(out.dead_letters) > _MAX_UNDELIVERED_LETTERS
            or len(out.results) > _MAX_HELD_RESULTS
        )

    async def deliver(self, *, results: bool = False) -> None:
        """Return once all outputs so far are durable. Results are not urgent, and wait until they are asked for."""
        async with self._lock:
            if self._failed:
                raise ConnectionAbortedError("an earlier delivery failed")
            self._failed = True
            out, self.out = self.out, Outputs()
            if not results and len(out.results) < _MAX_HELD_RESULTS:
                self.out.results, out.results = out.results, []
            await self._send(out)
            self._failed = False

    async def _send(self, out: Outputs) -> None:
        records: list[tuple[Topic, bytes, bytes | None]] = [
            *((Topic.ANOMALIES, codec.dumps(alert), alert.incident_id.encode()) for alert in out.alerts),
            *((Topic.INCIDENTS, codec.dumps(incident), incident.incident_id.encode()) for incident in out.incidents),
            *((Topic.DEAD_LETTERS, codec.dumps(letter), None) for letter in out.dead_letters),
            *((Topic.RESULTS, value, b"") for value in batches.pack(out.results)),
        ]
        send, name, sent = self.producer.send, self._cluster.name, []
        for topic, value, key in records:
            if len(value) <= MAX_RECORD_BYTES:
                sent.append(await send(name(topic), value, key))
            else:  # Kafka would refuse it at every replay, and so stop the partition for good.
                logger.error("dropped an output of %d bytes, which is too large for %s", len(value), name(topic))
        # The scoring stage drops steps below the highest that it has seen, so none may overtake one that fails.
        routed = route_steps(out.steps, self._partitions, self._shards)
        for values in zip_longest(*map(pack_steps, routed.values())):
            pairs = zip(routed, values, strict=True)
            await asyncio.gather(*[await send(name(Topic.STEPS), v, partition=p) for p, v in pairs if v])
        await asyncio.gather(*sent)
