"""Where facts wait until the broker has them. Unlike a trace, a fact is never given up without telling the caller."""

import threading
from collections.abc import Callable

from straywatch._backlog import Backlog
from straywatch._settings import Settings
from straywatch._stats import Stats
from straywatch._transport import Outgoing


class Receipt:
    """What became of a fact."""

    def __init__(self) -> None:
        self.error: str | None = None
        """Why the fact is lost, if it is."""
        self._settled = threading.Event()

    def wait(self, timeout: float | None = None) -> bool:
        """Whether the broker has acknowledged the fact in time. With no broker set, there is nothing to wait for."""
        return self._settled.wait(timeout) and self.error is None

    def settle(self, error: str | None = None) -> "Receipt":
        self.error = error
        self._settled.set()
        return self


class FactQueue:
    """Holds facts in memory. `put` runs on the caller's thread, `take` and `done` on the sender's."""

    def __init__(self, settings: Settings, stats: Stats, wake: Callable[[], None]) -> None:
        self.backlog: Backlog[tuple[Outgoing, Receipt]] = Backlog(
            settings.max_queue_size, settings.max_queue_bytes, wake
        )
        self._stats = stats
        self._taken: list[Receipt] = []

    def put(self, key: str, data: bytes) -> Receipt:
        receipt = Receipt()
        if not self.backlog.put(((key, data), receipt), len(data)):
            self._stats.count("facts_lost", "a fact is lost, because the queue is full")
            receipt.settle("the queue is full")
        return receipt

    def take(self, max_bytes: int) -> list[Outgoing]:
        """The oldest facts. If there are none, the next `put` must call `wake`."""
        taken = self.backlog.take(max_bytes)
        self._taken = [receipt for _, receipt in taken]
        return [outgoing for outgoing, _ in taken]

    def done(self, count: int, error: str | None = None) -> None:
        """What was last taken is durable, or has been refused for good."""
        if error:
            self._stats.count("facts_lost", f"facts are lost: {error}", count)
        for receipt in self._taken:
            receipt.settle(error)
        self.backlog.done(count)

    def close(self) -> None:
        """The sender has stopped, and what is left will not be sent."""
        left = [*self._taken, *(receipt for _, receipt in self.backlog.take(2**62))]
        for receipt in left:
            if not receipt.wait(0) and not receipt.error:
                receipt.settle("the SDK was closed before the broker had the fact")
