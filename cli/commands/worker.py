from pathlib import Path

import click

from straywatch.cli import options


@click.command()
@options.broker()
@options.config
@click.option(
    "--partitions",
    type=click.IntRange(1),
    envvar="STRAYWATCH_PARTITIONS",
    help="For topics that must be created, and so the most workers that can share the work.  [default: 6]",
)
@click.option(
    "--replication",
    type=click.IntRange(1),
    envvar="STRAYWATCH_REPLICATION",
    help="For topics that must be created.  [default: 3, or every broker if there are fewer]",
)
def worker(broker: str, config: Path | None, partitions: int | None, replication: int | None) -> None:
    """Run the pipeline on Kafka. Start more workers to scale."""
    import asyncio
    import logging
    import signal

    from straywatch.agents.config import load_config
    from straywatch.streams.admin import ensure_topics
    from straywatch.streams.cluster import Cluster

    cluster, settings = Cluster.from_environment(broker), load_config(config)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.ERROR, force=True)
    logging.getLogger("straywatch").setLevel(logging.INFO)

    async def run() -> None:
        count = await ensure_topics(cluster, partitions, replication)

        from straywatch.agents.worker import Worker

        running = Worker(cluster, settings, count)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, running.stop)
        await running.run()

    asyncio.run(run())
