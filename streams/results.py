"""What the stages publish, in batches, for the read side. Each travels as a JSON array that starts with its tag.

A replay repeats results, and the last one for a key stands.
"""

from typing import Any, Literal, NamedTuple, TypeAlias


class StepScore(NamedTuple):
    """A step's highest score. Steps that score 0 are left out."""

    tag: Literal["score"]
    session_id: str
    agent_id: str
    node_id: str | None
    score: float


class SessionVerdict(NamedTuple):
    """Sent whenever a session comes to rest."""

    tag: Literal["session"]
    session_id: str
    agent_id: str | None
    chain: str
    ended: bool


class AgentSnapshot(NamedTuple):
    """One shard of an agent: its totals, its warm-up and its behaviour graph."""

    tag: Literal["agent"]
    agent_id: str
    partition: int
    at_ms: int
    summary: dict[str, Any]


class Totals(NamedTuple):
    """What one partition of a stage has counted since it began. Each input is counted exactly once."""

    tag: Literal["totals"]
    stage: str
    partition: int
    clock_ms: int
    counts: dict[str, int]


Result: TypeAlias = StepScore | SessionVerdict | AgentSnapshot | Totals

_BY_TAG: dict[str, type[Result]] = {
    "score": StepScore,
    "session": SessionVerdict,
    "agent": AgentSnapshot,
    "totals": Totals,
}


def read_results(items: list[Any]) -> list[Result]:
    """Type the items of an unpacked batch, passing over tags from a later release."""
    return [_BY_TAG[item[0]](*item) for item in items if item[0] in _BY_TAG]
