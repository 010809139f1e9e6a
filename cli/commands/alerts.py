import click

from straywatch.cli import options

_REMEMBERED = 200_000


@click.command()
@options.broker()
@click.option("--follow", "-f", is_flag=True, help="Keep printing alerts as they come.")
@options.output_format
def alerts(broker: str, follow: bool, output_format: str) -> None:
    """Print alerts, each once."""
    import asyncio
    from collections import OrderedDict

    from pydantic import ValidationError

    from straywatch.cli.printing import print_alert
    from straywatch.streams import codec, kafka
    from straywatch.streams.alerts import Alert
    from straywatch.streams.cluster import Cluster
    from straywatch.streams.topics import Topic

    seen: OrderedDict[str, None] = OrderedDict()

    async def run() -> None:
        async for batch in kafka.read_topics(Cluster.from_environment(broker), Topic.ANOMALIES, follow=follow):
            for record in batch:
                try:
                    alert = Alert.model_validate_json(record.value or b"")
                except ValidationError as error:
                    click.echo(f"{record.topic}-{record.partition}@{record.offset}: {codec.describe(error)}", err=True)
                    continue
                if alert.alert_id in seen:
                    continue
                seen[alert.alert_id] = None
                if len(seen) > _REMEMBERED:
                    seen.popitem(last=False)
                if output_format == "jsonl":
                    click.echo(codec.dumps(alert))
                else:
                    print_alert(alert)

    asyncio.run(run())
