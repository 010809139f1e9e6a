"""Delivers the stages' outputs to their topics."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping
from itertools import zip_longest
from zlib import crc32

from straywatch.agents.stage import Outputs
from straywatch.streams import codec, kafka
from straywatch.streams.cluster import Cluster
from straywatch.streams.steps import Step
from straywatch.streams.topics import Topic

_MAX_HELD_RESULTS = 20_000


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


class Outbox:
    """Stages append to `out`. Once a delivery has failed, every later one fails too, so no checkpoint can cover it."""

    def __init__(self, cluster: Cluster, partitions: int, shards: Mapping[str, int]) -> None:
        self.out = Outputs()
        self.producer = kafka.new_producer(cluster)
        self._cluster, self._partitions, self._shards = cluster, partitions, shards
        self._lock = asyncio.Lock()
        self._failed = False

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
        send, name = self.producer.send, self._cluster.name
        sent = [await send(name(Topic.ANOMALIES), codec.dumps(a), a.incident_id.encode()) for a in out.alerts]
        sent += [await send(name(Topic.INCIDENTS), codec.dumps(i), i.incident_id.encode()) for i in out.incidents]
        sent += [await send(name(Topic.DEAD_LETTERS), codec.dumps(letter)) for letter in out.dead_letters]
        if out.results:
            sent += [await send(name(Topic.RESULTS), value, partition=0) for value in codec.pack(out.results)]
        # The scoring stage drops steps below the highest that it has seen, so none may overtake one that fails.
        routed = route_steps(out.steps, self._partitions, self._shards)
        for values in zip_longest(*map(codec.pack, routed.values())):
            pairs = zip(routed, values, strict=True)
            await asyncio.gather(*[await send(name(Topic.STEPS), v, partition=p) for p, v in pairs if v])
        await asyncio.gather(*sent)
