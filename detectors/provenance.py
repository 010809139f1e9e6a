"""Where did this argument come from? The SDK and the session stage answer with the same code."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

_WORD = re.compile(r"[^\W\d_]{3,}")


def goal_digests(goal: str, digest: Callable[[str], str]) -> list[str]:
    """Digests of the goal's word stems, which let a baseline tell goals apart without reading them."""
    return [digest(stem) for stem in list(dict.fromkeys(word[:5] for word in _WORD.findall(goal.lower())))[:24]]


@dataclass
class Provenance:
    """The goal and the latest outputs of one agent in one session."""

    goal: str = ""
    outputs: list[tuple[str, str]] = field(default_factory=list)

    def set_goal(self, goal: str) -> None:
        self.goal = goal[:8192].lower()

    def signals(self, tool: str, arguments: Any) -> Any:
        """What to send in a call's `signals`, or None. `arguments` is plain JSON data."""
        found = []
        for key, value in list(arguments.items())[:16] if isinstance(arguments, dict) else ():
            if isinstance(value, str) and value and (text := value.lower()) not in self.goal:
                found += [(key[:64], source, 0.0) for source, output in self.outputs if text in output][:1]
        return found or None

    def remember(self, tool: str, output: str) -> None:
        """Keep a call's output: a string as it is, anything else as compact JSON."""
        self.outputs = [*self.outputs[-15:], (tool, output[:8192].lower())]
