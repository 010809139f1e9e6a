"""What detectors look at and what they find. Imports nothing heavy, because the SDK runs some of them."""

from typing import Literal, NotRequired, TypeAlias, TypedDict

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
