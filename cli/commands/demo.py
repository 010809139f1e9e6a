import click


@click.command()
@click.option("--seed", default=1, help="Another seed gives another fleet.")
def demo(seed: int) -> None:
    """Run a simulated fleet through the real SDK and the pipeline, and print the alerts."""
    import time
    from collections import Counter
    from itertools import chain

    from straywatch.agents.pipeline import Pipeline
    from straywatch.cli.printing import print_alert
    from straywatch.simulator import story
    from straywatch.simulator.fleet import Fleet

    click.echo("Simulating a fleet of agents: a quiet hour, then a bad quarter of an hour.\n")
    pipeline, alerts = Pipeline(), Counter[str]()
    with Fleet(seed, int(time.time() - story.QUIET_S - story.TROUBLE_S) * 1000) as fleet:
        for records, now_ms in story.in_batches(chain(story.quiet(fleet), story.trouble(fleet))):
            for alert in pipeline.feed(records, now_ms).alerts:
                alerts[alert.incident_id] += 1
                if alerts[alert.incident_id] == 1:
                    print_alert(alert)
    totals = pipeline.sessions.totals
    click.echo(
        f"\n{totals['traces']:,} events in {totals['sessions']:,} sessions gave {alerts.total()} alerts "
        f"in {len(alerts)} incidents. The first alert of each is above."
    )
