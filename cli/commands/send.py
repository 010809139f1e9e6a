from pathlib import Path

import click

from straywatch.cli import options


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.INPUT_FILE)
@options.broker()
def send(files: tuple[Path, ...], broker: str) -> None:
    """Publish files of records. Exits 1 if a line could not be sent."""
    import asyncio

    from straywatch.cli.sending import send_files
    from straywatch.streams.cluster import Cluster

    sent, skipped = asyncio.run(send_files(files, Cluster.from_environment(broker)))
    click.echo(f"Sent {sent:,} records" + (f" and skipped {skipped:,}." if skipped else "."), err=True)
    if skipped:
        raise SystemExit(1)
