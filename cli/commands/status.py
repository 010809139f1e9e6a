from typing import TYPE_CHECKING

import click

from straywatch.cli import options

if TYPE_CHECKING:
    from straywatch.agents.status import Status

_LISTED = 20


@click.command()
@options.broker()
@options.output_format
def status(broker: str, output_format: str) -> None:
    """Show owners, lag, totals, dead letters and warm-up. Exits 1 if no worker runs or data was lost."""
    import asyncio

    from straywatch.agents.status import read_status
    from straywatch.streams import codec
    from straywatch.streams.cluster import Cluster

    found = asyncio.run(read_status(Cluster.from_environment(broker)))
    if output_format == "jsonl":
        click.echo(codec.dumps(found))
    else:
        _print(found)
    if found.problems:
        raise SystemExit(1)


def _print(found: "Status") -> None:
    from straywatch.streams.text import printable

    width = max(map(len, ["owner", *found.workers]))
    topics = found.partitions[0].lag
    click.secho(f"partition  {'owner':<{width}}" + "".join(f"{f'{t} lag':>15}" for t in topics), bold=True)
    for partition in found.partitions:
        lags = "".join(f"{lag:>15,}" for lag in partition.lag.values())
        click.echo(printable(f"{partition.number:>9}  {partition.owner or '-':<{width}}{lags}"))
    if idle := set(found.workers) - {partition.owner for partition in found.partitions}:
        click.echo(printable(f"Without partitions: {', '.join(sorted(idle))}"))

    click.echo()
    for stage, totals in found.totals.items():
        counts = ", ".join(f"{count:,} {what.replace('_', ' ')}" for what, count in totals.items() if count)
        click.echo(f"{stage + ' stage':<15} {counts or 'nothing yet'}")

    # Of an agent's shards, the one that has learnt least speaks for it.
    ranked = sorted(found.agents, key=lambda agent: -agent.warm_up["sessions"])
    warming = {agent.agent_id: agent.warm_up for agent in ranked if agent.warming_up}
    click.echo(f"\nAgents: {len({agent.agent_id for agent in found.agents}):,}, with {len(warming):,} warming up")
    for agent_id, warm_up in list(warming.items())[:_LISTED]:
        click.echo(printable(f"  {agent_id}: {warm_up['sessions']} of {warm_up['needed']} sessions learnt"))

    for warning in found.warnings:
        click.secho(printable(f"Warning: {warning}"), fg="yellow")
    for problem in found.problems:
        click.secho(f"Problem: {problem}", fg="red", bold=True)
