"""Every place where Straywatch reaches into Faust. `tests/agents/test_driver.py` fails if one of them moves.

Faust keeps the consumer group, the co-partitioning, the agents, timers and signals. Its tables, acknowledgements,
producer and web server are not used: under rebalances its tables count events twice and its producer loses outputs.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import faust
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from faust.app.base import BootStrategy
from faust.transport.drivers import aiokafka as stock
from faust.transport.utils import DefaultSchedulingStrategy
from faust.types import TP

from straywatch.streams import kafka
from straywatch.streams.cluster import Cluster

SESSION_TIMEOUT_S = 8


class _WholeFetch(DefaultSchedulingStrategy):
    """Give an agent all that a fetch brought from a partition as one message, since each costs Faust about 50 µs."""

    def iterate(self, records: Mapping[TP, list[ConsumerRecord]]) -> Iterator[tuple[TP, ConsumerRecord]]:
        for tp, batch in records.items():
            yield tp, dataclasses.replace(batch[-1], key=None, value=batch, headers=())


class _ConsumerThread(stock.AIOKafkaConsumerThread):
    def _create_worker_consumer(self, transport: stock.Transport) -> AIOKafkaConsumer:
        """Faust's own consumer shows aborted records, and waits 1.5 s on idle partitions while others have work."""
        assert isinstance(self.app, App)
        self._assignor = self.app.assignor
        return kafka.new_reader(
            self.app.cluster,
            group_id=self.app.conf.id,
            partition_assignment_strategy=[self._assignor],
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            fetch_max_wait_ms=100,
            max_partition_fetch_bytes=256 * 1024,
            session_timeout_ms=SESSION_TIMEOUT_S * 1000,
            rebalance_timeout_ms=30_000,
            heartbeat_interval_ms=500,
        )

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would warn that nothing is acknowledged or committed. Checkpoints do the committing."""


class _Consumer(stock.Consumer):
    def _new_consumer_thread(self) -> stock.AIOKafkaConsumerThread:
        return _ConsumerThread(self, loop=self.loop, beacon=self.beacon)


class _Transport(stock.Transport):
    Consumer = _Consumer


class _Boot(BootStrategy):
    enable_web = False
    enable_kafka_producer = False


@dataclasses.dataclass(frozen=True)
class Progress:
    """What the consumer knows of one partition."""

    handed_over: int
    """Everything below this offset has been given to Faust, which may have dropped some of it."""
    end: int
    as_of_ms: int


class App(faust.App):
    """A Faust app that consumes raw batches and does nothing else by itself."""

    BootStrategy = _Boot

    def __init__(self, cluster: Cluster, **settings: Any) -> None:
        self.cluster = cluster
        super().__init__(
            cluster.group,
            broker=[f"kafka://{address}" for address in cluster.addresses],
            ConsumerScheduler=_WholeFetch,
            broker_session_timeout=SESSION_TIMEOUT_S,
            stream_buffer_maxsize=4,
            stream_recovery_delay=0,
            stream_wait_empty=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            web_enabled=False,
            **settings,
        )
        self.transport = _Transport(self.conf.broker_consumer, self)

    def _create_directories(self) -> None:
        """There are no tables, so nothing goes to disk."""

    def progress(self, tp: TopicPartition) -> Progress | None:
        """None until the partition has been fetched from, and while the group rebalances."""
        assert isinstance(self.consumer, _Consumer)
        consumer = self.consumer._thread._ensure_consumer()
        subscription = consumer._subscription.subscription
        state = subscription and subscription.assignment and subscription.assignment.state_value(tp)
        if not state or state.highwater is None or (position := state._position) is None:
            return None
        return Progress(position, state.highwater, state.timestamp)
