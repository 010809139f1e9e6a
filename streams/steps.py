"""What the session stage hands to the scoring stage. Steps hold names, numbers and digests, never values."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Final, Literal, NamedTuple, NotRequired, TypeAlias

from typing_extensions import TypedDict  # Before Python 3.12, pydantic cannot restore the standard one.

Kind: TypeAlias = Literal[
    # What an agent did. These are the nodes of its behaviour graph.
    "tool",
    "model",
    "node",
    "spawn",
    "send",
    "receive",
    "decision",
    "goal",
    "plan",
    "constraint",
    # Bookkeeping.
    "start",
    "wait",
    "end",
    "finding",
    "clock",
]

REPEATABLE: Final = -1
"""The `source` of a step that timers, or both input topics together, released. Seeing it twice must be harmless."""


class Evidence(TypedDict):
    """One reason, in words and, where there are any, in figures."""

    message: str
    observed: NotRequired[float]
    usual: NotRequired[float]


class Finding(TypedDict):
    """What one detector makes of one step. A session alerts once for each detector and subject."""

    detector: str
    subject: str
    """What the finding is about, usually a tool."""
    score: float
    evidence: list[Evidence]
    hard: NotRequired[bool]
    """True when the evidence leaves no doubt, so that one alert is enough to page."""
    notice: NotRequired[bool]
    """True for news that is no anomaly, such as a new version."""
    cause: NotRequired[str]
    """Detectors that see one fault from different sides name the same cause, and so share an incident."""


class Step(NamedTuple):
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


step_from: Callable[[Iterable[Any]], Step] = partial(tuple.__new__, Step)
"""A step from all its fields in order, for the hot path: it is much cheaper than `Step(...)`."""
