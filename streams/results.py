"""What the stages publish, in batches, for the read side. Each travels as a JSON array that starts with its tag.

A replay repeats results, and the last one for a key stands.
"""

from typing import Any, TypeAlias

from msgspec import Struct


class _Result(Struct, array_like=True, gc=False):
    pass


class StepScore(_Result, tag="score"):
    """A step's highest score. Steps that score 0 are left out."""

    session_id: str
    agent_id: str
    node_id: str | None
    score: float


class SessionVerdict(_Result, tag="session"):
    """Sent whenever a session comes to rest."""

    session_id: str
    agent_id: str | None
    chain: str
    ended: bool


class AgentSnapshot(_Result, tag="agent"):
    """One shard of an agent: its totals, its warm-up and its behaviour graph."""

    agent_id: str
    partition: int
    at_ms: int
    summary: dict[str, Any]


class Totals(_Result, tag="totals"):
    """What one partition of a stage has counted since it began. Each input is counted exactly once."""

    stage: str
    partition: int
    clock_ms: int
    counts: dict[str, int]


Result: TypeAlias = StepScore | SessionVerdict | AgentSnapshot | Totals
