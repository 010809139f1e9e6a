"""The detectors that need no baseline. The SDK and the session stage run the same ones, so their alerts agree."""

from dataclasses import dataclass, field
from typing import Any

from straywatch.detectors.runaway import Loops, Retries
from straywatch.streams.steps import Finding, Kind


@dataclass
class Watch:
    """Follows one agent through one session."""

    loops: Loops = field(default_factory=Loops)
    retries: Retries = field(default_factory=Retries)

    def observe(
        self, kind: Kind, name: str, input_digest: str | None, output_digest: str | None, error: str | None, detail: Any
    ) -> list[Finding] | None:
        """Take the agent's next step, described as in `Step`, and return what it shows, if anything."""
        if kind != "tool":
            return None
        finding = self.retries.observe(name, error)
        if error is None:
            finding = self.loops.observe(name, input_digest, output_digest)
        return [finding] if finding else None
