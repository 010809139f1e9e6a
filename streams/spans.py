"""The record that stands for one OpenTelemetry span, and the rules that need several of them."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Final, Literal, TypeAlias

from straywatch.streams.fields import Json
from straywatch.streams.records import Diagnostic, Id, Name

SPAN: Final = "otlp.span"

Role: TypeAlias = Literal["tool", "model", "agent", "handoff", "other"]

MAX_DEPTH = 64
"""How far up its trace a span looks for an ancestor."""


class Span(Diagnostic):
    """`otlp.span`: its session is its trace, its node is its span id, and its timestamp is when it began."""

    node_id: Id
    role: Role
    named: bool = False
    """Whether the span itself names its agent. If not, `agentId` is the name of its service."""
    conversation_id: Name | None = None
    peer_agent_id: Name | None = None
    goal: str | None = None
    more: bool = False
    """Whether more of this trace follows from the same request."""


def ancestors(parent_id: str | None, parents: Mapping[str, str | None]) -> Iterator[str]:
    """The ids above a span, nearest first. Unless it is the root's, the last is that of a span yet to arrive."""
    for _ in range(MAX_DEPTH):
        if not parent_id:
            return
        yield parent_id
        parent_id = parents.get(parent_id)


def in_order(spans: Iterable[Json]) -> list[Json]:
    """Each span before its children, so that only siblings' clocks are compared. Ties keep their order."""
    by_id = {span["nodeId"]: span for span in sorted(spans, key=lambda span: span["timestamp"])}
    children: dict[str | None, list[str]] = {}
    for span_id, span in by_id.items():
        parent_id = span.get("parentNodeId")
        children.setdefault(parent_id if parent_id in by_id else None, []).append(span_id)
    ordered = []
    stack = [*children.get(None, ()), *by_id][::-1]  # The second lot matters only if parents form a cycle.
    while by_id:
        if (span_id := stack.pop()) in by_id:
            ordered.append(by_id.pop(span_id))
            stack += reversed(children.get(span_id, ()))
    return ordered


def call_of(span: Json) -> str | None:
    """What two nested spans share if both describe one call, as they do when it is instrumented twice."""
    return "model" if span["role"] == "model" else f"tool {span.get('tool')}" if span["role"] == "tool" else None


def speaks_for_call(span: Json) -> bool:
    """An inner model span with neither tokens nor an error leaves the telling to the span around it."""
    return span["role"] == "tool" or (span["role"] == "model" and bool(span.get("usage") or span.get("errorType")))


def counted(spans: Iterable[Json]) -> list[Json]:
    """One trace's tool and model calls, in order. Of nested spans for one call, the innermost counts."""
    by_id = {span["nodeId"]: span for span in in_order(spans)}
    parents = {span_id: span.get("parentNodeId") for span_id, span in by_id.items()}
    wrappers = set()
    for span in filter(speaks_for_call, by_id.values()):
        for span_id in ancestors(span.get("parentNodeId"), parents):
            if (outer := by_id.get(span_id)) and outer["role"] != "other":
                if call_of(outer) != call_of(span):
                    break
                wrappers.add(span_id)
    return [span for span_id, span in by_id.items() if call_of(span) and span_id not in wrappers]
