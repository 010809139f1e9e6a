"""Times planted loops from the moment that they are sent until their alerts can be read."""

import asyncio
import time

import orjson
from aiokafka import AIOKafkaProducer

from chaos.fleet import until
from chaos.traffic import Traffic
from straywatch.streams import kafka
from straywatch.streams.cluster import Cluster
from straywatch.streams.publish import publish
from straywatch.streams.topics import Topic

_EVERY_S = 0.025


class Probes:
    """Each has a session and an agent of its own choosing, so together they take every path through the workers."""

    def __init__(self, producer: AIOKafkaProducer, cluster: Cluster) -> None:
        self._producer, self._cluster = producer, cluster
        self._sent: dict[str, float] = {}
        self._delays: dict[str, float] = {}

    async def run(self) -> None:
        await asyncio.gather(self._send(), self._listen())

    async def during(self, seconds: float) -> list[float]:
        """The delays in seconds, sorted, of all that are sent in this time from now."""
        first = len(self._sent)
        await asyncio.sleep(seconds)
        sessions = list(self._sent)[first:]
        await until(lambda: all(session in self._delays for session in sessions), 120)
        return sorted(self._delays[session] for session in sessions)

    async def _send(self) -> None:
        traffic = Traffic(seed=0, width=0, prefix="probe-")
        while True:
            records = list(traffic.session(loop=True))
            self._sent[records[0]["sessionId"]] = time.monotonic()
            await asyncio.gather(publish(self._producer, self._cluster, records), asyncio.sleep(_EVERY_S))

    async def _listen(self) -> None:
        async for batch in kafka.read_topics(self._cluster, Topic.ANOMALIES, follow=True):
            for alert in (orjson.loads(record.value) for record in batch):
                if alert["detector"] == "loop" and (sent := self._sent.get(alert["sessionId"])):
                    self._delays.setdefault(alert["sessionId"], time.monotonic() - sent)
