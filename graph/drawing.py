"""Writes a behaviour graph, as `BehaviourGraph.as_json` gives it, for Graphviz and Mermaid. Names stay text."""

import re

from straywatch.streams.fields import Json
from straywatch.streams.text import printable

_DOT_STYLES = {"new": ', color="red"', "rare": ', color="orange", style="dashed"', "usual": ""}
_MERMAID_ARROWS = {"new": "==>", "rare": "-.->", "usual": "-->"}


def label_of(node_id: str) -> str:
    kind, _, name = node_id.partition(":")
    return printable(name if kind == "tool" and name else f"{kind} {name}".strip())


def _numbered(graph: Json) -> dict[str, str]:
    """An id of our own for each node, and for each end of an edge whose node has been evicted."""
    ends = [end for edge in graph["edges"] for end in (edge["from"], edge["to"])]
    return {name: f"n{i}" for i, name in enumerate(dict.fromkeys([*(node["id"] for node in graph["nodes"]), *ends]))}


def as_dot(graph: Json) -> str:
    ids = _numbered(graph)
    lines = ["digraph behaviour {", "  rankdir=LR;", "  node [shape=box, style=rounded];"]
    for name, key in ids.items():
        label = label_of(name).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
        lines.append(f'  {key} [label="{label}"];')
    lines += [
        f'  {ids[edge["from"]]} -> {ids[edge["to"]]} [label="{edge["count"]}"{_DOT_STYLES[edge["habit"]]}];'
        for edge in graph["edges"]
    ]
    return "\n".join([*lines, "}", ""])


def as_mermaid(graph: Json) -> str:
    ids = _numbered(graph)
    lines = ["flowchart LR"]
    for name, key in ids.items():
        label = re.sub(r"[^\w .\-]", lambda found: f"#{ord(found[0])};", label_of(name))
        lines.append(f'  {key}["{label}"]')
    lines += [
        f"  {ids[edge['from']]} {_MERMAID_ARROWS[edge['habit']]}|{edge['count']}| {ids[edge['to']]}"
        for edge in graph["edges"]
    ]
    return "\n".join([*lines, ""])
