"""How often a stage is worth saving."""

from dataclasses import dataclass

EVERY_MS = 4000
LONGEST_MS = 20_000

_SMALL_BYTES = 2**20
_BYTES_PER_EVENT = 32  # Writing this much costs about a twentieth of what an event does.


@dataclass
class Pacing:
    """A delta holds each changed entity whole, so with many agents or open sessions it can dwarf the work it saves.

    A large one therefore waits for enough events to pay for it. What a crash would replay stays in proportion to what
    has to be restored anyway.
    """

    delta_bytes: int = 0
    events: int = 0
    saved_ms: int = 0

    def is_due(self, events: int, now_ms: int) -> bool:
        """Ask every `EVERY_MS`. `events` is the stage's running total."""
        allowed_bytes = max(_SMALL_BYTES, _BYTES_PER_EVENT * (events - self.events))
        return self.delta_bytes <= allowed_bytes or now_ms - self.saved_ms > LONGEST_MS - EVERY_MS // 2

    def saved(self, delta_bytes: int, events: int, now_ms: int) -> None:
        self.delta_bytes, self.events, self.saved_ms = delta_bytes, events, now_ms
