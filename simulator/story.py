"""What `straywatch demo` shows: a quiet hour in which the fleet is learnt, then a bad quarter of an hour."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from straywatch.simulator.fleet import Fleet
from straywatch.streams.fields import Json

QUIET_S = 3600
TROUBLE_S = 900


def quiet(fleet: Fleet) -> Iterator[tuple[int, Json]]:
    return fleet.run(QUIET_S)


def trouble(fleet: Fleet) -> Iterator[tuple[int, Json]]:
    fleet.plant("loop", "coding-agent")
    yield from fleet.run(120)
    fleet.versions["research-agent"] = "1.1"
    yield from fleet.run(120)
    fleet.plant("slow_call", "support-agent")
    yield from fleet.run(120)
    fleet.plant("token_burn", "coding-agent")
    yield from fleet.run(300)
    fleet.world.failing["search_kb"] = 1.0
    yield from fleet.run(120)
    del fleet.world.failing["search_kb"]
    fleet.plant("hijack", "billing-agent")
    yield from fleet.run(120)


def in_batches(arrivals: Iterable[tuple[int, Json]], span_ms: int = 1000) -> Iterator[tuple[list[Json], int]]:
    """Group records as a host would meet them: each batch with the time by which all of it had arrived."""
    for slot, batch in groupby(arrivals, lambda arrival: arrival[0] // span_ms):
        yield [record for _, record in batch], (slot + 1) * span_ms
