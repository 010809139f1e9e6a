"""Creates the missing topics and checks the rest."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress

from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaConnectionError, NodeNotReadyError, TopicAlreadyExistsError, for_code

from straywatch.streams import kafka
from straywatch.streams.cluster import Cluster, ClusterError
from straywatch.streams.fields import MAX_RECORD_BYTES
from straywatch.streams.topics import CO_PARTITIONED, COMPACTED, DEFAULT_PARTITIONS, STAGE_INPUTS, Topic, settings

logger = logging.getLogger(__name__)


def new_admin(cluster: Cluster) -> AIOKafkaAdminClient:
    return AIOKafkaAdminClient(**cluster.client_options())


async def ensure_topics(cluster: Cluster, partitions: int | None = None, replication: int | None = None) -> int:
    """Make the cluster ready and return the partition count, which an existing traces topic decides.

    Raises `ClusterError` if a topic is set up in a way that would lose data. Existing topics are never changed.
    """
    async with kafka.connected(new_admin(cluster), cluster) as admin:
        with kafka.explained(cluster, "set up the topics"):
            async with asyncio.timeout(kafka.STALL_TIMEOUT_S):
                counts, configs = await _set_up(admin, cluster, partitions or DEFAULT_PARTITIONS, replication)
    count = counts[Topic.TRACES]
    if partitions and partitions != count:
        logger.warning("%s already has %d partitions, so that count stands", cluster.name(Topic.TRACES), count)
    if problems := [p for topic in Topic for p in _check(cluster, topic, counts[topic], count, configs.get(topic, {}))]:
        raise ClusterError("; ".join(problems))
    return count


async def _set_up(
    admin: AIOKafkaAdminClient, cluster: Cluster, partitions: int, replication: int | None
) -> tuple[dict[Topic, int], dict[Topic, dict[str, str]]]:
    while True:
        with suppress(
            NodeNotReadyError, KafkaConnectionError
        ):  # aiokafka picks any broker, even one that has just died.
            copies = replication or min(3, len((await kafka.describe(admin, [])).brokers()))
            # Traces come first, so that processes which start together agree on the count.
            counts = await _create(admin, cluster, [Topic.TRACES], partitions, copies)
            counts = await _create(admin, cluster, list(Topic), counts[Topic.TRACES], copies)
            return counts, await _configs(admin, cluster)
        await asyncio.sleep(0.2)


async def _create(
    admin: AIOKafkaAdminClient, cluster: Cluster, topics: list[Topic], partitions: int, replication: int
) -> dict[Topic, int]:
    """Create those that are missing, wait until each is known, and return their partition counts."""
    in_sync = {"min.insync.replicas": "2"} if replication >= 3 else {}
    while True:
        metadata = await kafka.describe(admin, map(cluster.name, topics))
        counts = {topic: len(metadata.partitions_for_topic(cluster.name(topic)) or ()) for topic in topics}
        if not (missing := [topic for topic in topics if not counts[topic]]):
            return counts
        requests = [
            NewTopic(
                cluster.name(t), partitions if t in CO_PARTITIONED else 1, replication, None, settings(t) | in_sync
            )
            for t in missing
        ]
        for name, code, *why in (await admin.create_topics(requests)).topic_errors:
            if code and for_code(code) is not TopicAlreadyExistsError:
                raise ClusterError(
                    f"cannot create topic {name}: {why[0] if why and why[0] else for_code(code).message}"
                )
        await asyncio.sleep(0.05)


async def _configs(admin: AIOKafkaAdminClient, cluster: Cluster) -> dict[Topic, dict[str, str]]:
    """Each topic's settings. Those that this user may not read come back empty."""
    topics = {cluster.name(topic): topic for topic in Topic}
    replies = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name) for name in topics])
    return {
        topics[resource["resource_name"]]: {e["config_names"]: e["config_value"] for e in resource["config_entries"]}
        for reply in replies
        for resource in reply.to_object()["resources"]
    }


def _check(cluster: Cluster, topic: Topic, count: int, expected: int, config: dict[str, str]) -> Iterable[str]:
    name = cluster.name(topic)
    if topic in CO_PARTITIONED and count != expected:
        yield f"{name} has {count} partitions and needs {expected}, as {cluster.name(Topic.TRACES)} has"
    policy = "compact" if topic in COMPACTED else "delete"
    if config.get("cleanup.policy", policy) != policy:
        yield f"{name} has cleanup.policy={config['cleanup.policy']}, which would lose records; set it to {policy}"
    if int(config.get("max.message.bytes", MAX_RECORD_BYTES)) < MAX_RECORD_BYTES:
        yield f"{name} has max.message.bytes={config['max.message.bytes']}; set it to 1048588 or more"
    if config.get("unclean.leader.election.enable") == "true":
        logger.warning("%s has unclean.leader.election.enable=true, so losing a broker can lose records", name)
    if topic in STAGE_INPUTS and config.get("message.timestamp.type") == "CreateTime":
        logger.warning("%s has message.timestamp.type=CreateTime; set LogAppendTime, or senders' clocks time out", name)
