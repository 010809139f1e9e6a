"""Publishes files."""

import asyncio
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

from aiokafka.errors import KafkaError

from straywatch.cli.printing import print_problem
from straywatch.streams import codec, kafka
from straywatch.streams.admin import ensure_topics
from straywatch.streams.cluster import Cluster, ClusterError
from straywatch.streams.files import Entry, read_records
from straywatch.streams.publish import publish

_BATCH = 1000


def _problem(entry: Entry) -> str | None:
    try:
        if entry.error is None:
            codec.validate(entry.item)
    except codec.BadRecord as error:
        return str(error)
    return entry.error


async def send_files(paths: Iterable[Path], cluster: Cluster) -> tuple[int, int]:
    """Return how many records are durable, and how many were reported and skipped."""
    await ensure_topics(cluster)
    sent = skipped = 0
    async with kafka.connected(kafka.new_producer(cluster), cluster) as producer:
        for path in paths:
            entries = read_records(path)
            while batch := list(islice(entries, _BATCH)):
                records = []
                for entry in batch:
                    if problem := _problem(entry):
                        print_problem(path, entry.line, problem)
                    else:
                        records.append(entry.item)
                try:
                    async with asyncio.timeout(kafka.STALL_TIMEOUT_S):
                        await publish(producer, cluster, records)
                except (KafkaError, TimeoutError) as error:
                    raise ClusterError(f"Kafka at {cluster.broker} took {sent:,} records, then: {error!r}") from error
                sent, skipped = sent + len(records), skipped + len(batch) - len(records)
    return sent, skipped
