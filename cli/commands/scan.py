from pathlib import Path

import click

from straywatch.cli import options


@click.command()
@click.argument("files", nargs=-1, required=True, type=options.INPUT_FILE)
@click.option("--baseline", type=options.INPUT_FILE, help="Learn from this file only.")
@options.output_format
@options.config
@click.option("--fail-on-alert", is_flag=True, help="Exit 1 if any session alerts.")
def scan(
    files: tuple[Path, ...], baseline: Path | None, output_format: str, config: Path | None, fail_on_alert: bool
) -> None:
    """Score files of records, learning as it goes."""
    import gc
    from collections.abc import Iterator
    from functools import partial

    import orjson

    from straywatch.agents.config import load_config
    from straywatch.agents.scan import Scan, Summary
    from straywatch.cli.printing import print_alert, print_problem
    from straywatch.streams.files import read_records

    running = Scan(load_config(config))
    gc.set_threshold(50_000, 20, 100)

    def summaries() -> Iterator[Summary]:
        if baseline:
            running.learn(read_records(baseline), partial(print_problem, baseline))
        for path in files:
            yield from running.score(read_records(path), partial(print_problem, path))
        yield from running.finish()

    sessions = alerted = 0
    for summary in summaries():
        row = summary.as_json()
        sessions, alerted = sessions + 1, alerted + row["alerted"]
        if output_format == "jsonl":
            click.echo(orjson.dumps(row))
        else:
            for alert in summary.alerts:
                print_alert(alert)
    if output_format == "text":
        click.echo(f"{alerted:,} of {sessions:,} sessions alerted.")
    if alerted and fail_on_alert:
        raise SystemExit(1)
