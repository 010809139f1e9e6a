"""Agents that go round in circles."""

from dataclasses import dataclass, field

from straywatch.streams.steps import Finding

LOOP_CALLS = 6
RETRY_CALLS = 6


@dataclass
class Loops:
    """The same call with the same result, again and again."""

    last: str = ""
    count: int = 0

    def observe(self, tool: str, input_digest: str | None, output_digest: str | None) -> Finding | None:
        call = f"{tool} {input_digest} {output_digest}"
        self.last, self.count = call, self.count + 1 if call == self.last else 1
        if self.count < LOOP_CALLS:
            return None
        message = f"`{tool}` was called {self.count} times with the same arguments and the same result"
        return Finding(detector="loop", subject=tool, score=0.95, hard=True, evidence=[{"message": message}])


@dataclass
class Retries:
    """One tool failing time after time."""

    failures: dict[str, int] = field(default_factory=dict)

    def observe(self, tool: str, error: str | None) -> Finding | None:
        self.failures = {tool: self.failures.get(tool, 0) + 1} if error else {}
        if self.failures.get(tool, 0) < RETRY_CALLS:
            return None
        message = f"`{tool}` failed {self.failures[tool]} times in a row"
        return Finding(detector="retries", subject=tool, score=0.95, hard=True, evidence=[{"message": message}])
