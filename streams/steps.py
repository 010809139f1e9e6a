"""What the session stage hands to the scoring stage. Steps hold names, numbers and digests, never values."""

from typing import Any, Final

from msgspec import Struct

from straywatch.streams.findings import Finding, Kind

REPEATABLE: Final = -1
"""The `source` of a step that timers, or both input topics together, released. Seeing it twice must be harmless."""


class Step(Struct, array_like=True, gc=False):
    """One event, reduced to what detectors need. It travels as a JSON array, so new fields go last."""

    source: int
    """The input partition that released the step. With `offset` and `item`, it tells a replay from a new step."""
    offset: int
    item: int
    arrived_ms: int
    kind: Kind
    session_id: str
    agent_id: str
    agent_version: str | None = None
    node_id: str | None = None
    timestamp: int = 0
    name: str = ""
    """The tool, model, workflow node, other agent or chosen option."""
    duration_ms: float | None = None
    error: str | None = None
    """The type of the error, if the step failed."""
    input_tokens: int = 0
    output_tokens: int = 0
    output_size: int | None = None
    detail: Any = None
    """What is particular to the kind: a tool's signals, a start's goal digests, a decision's other options."""
    findings: list[Finding] | None = None
    """What the detectors that need no baseline found."""
