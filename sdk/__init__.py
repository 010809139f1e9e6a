"""Straywatch tells you which LLM agent has strayed, at which step and why."""

from typing import TYPE_CHECKING, Any

from straywatch._alerts import Subscription
from straywatch._client import Straywatch, init
from straywatch._event import TraceEvent
from straywatch._facts import Receipt
from straywatch._session import Session
from straywatch._stats import Flushed, Stats
from straywatch.sinks import ConsoleSink, JsonLinesSink, Sink

if TYPE_CHECKING:
    from straywatch.streams.alerts import Alert

__all__ = [
    "Alert",
    "ConsoleSink",
    "Flushed",
    "JsonLinesSink",
    "Receipt",
    "Session",
    "Sink",
    "Stats",
    "Straywatch",
    "Subscription",
    "TraceEvent",
    "init",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name != "Alert":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from straywatch.streams.alerts import Alert  # It needs pydantic, which takes longer to load than the SDK.

        return Alert
