"""Queues records for the transport. Nothing here blocks the caller, and asyncio is loaded on the sender's thread."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from straywatch._backlog import Backlog
from straywatch._facts import FactQueue
from straywatch._process import importing, start_thread
from straywatch._settings import Settings
from straywatch._stats import Stats
from straywatch._transport import Outgoing
from straywatch.streams.clock import wall_ms
from straywatch.streams.fields import Json

if TYPE_CHECKING:
    from straywatch._sender import Sender


class Outbox:
    def __init__(self, settings: Settings, stats: Stats, on_alert: Callable[[Json], None]) -> None:
        self.settings, self.stats, self.on_alert = settings, stats, on_alert
        self.traces: Backlog[Outgoing] = Backlog(settings.max_queue_size, settings.max_queue_bytes, self.wake)
        self.facts = FactQueue(settings, stats, self.wake)
        self.alerts_since_ms: int | None = None
        """Set once somebody wants the fleet's alerts."""
        self.problem = ""
        """Why the last attempt to send failed, if it did."""
        self.closing = False
        self._sender: Sender | None = None
        self._thread: threading.Thread | None = None
        self._unstarted = threading.Lock()
        self.facts.recover()

    def listen(self) -> None:
        """Ask for the fleet's alerts from now on. They come once the sender is awake."""
        self.alerts_since_ms = self.alerts_since_ms or wall_ms()

    def wake(self) -> None:
        if self._sender:
            self._sender.wake()
        elif self._unstarted.acquire(blocking=False):
            self._thread = start_thread("sender", self._run)

    def close(self, timeout: float) -> None:
        self.closing = True
        if self._thread:
            self.wake()
            self._thread.join(timeout)
        self.facts.close()

    def _run(self) -> None:
        try:
            with importing():
                from straywatch._sender import Sender

                self._sender = Sender(self)
            self._sender.run()
        except Exception as error:
            self.stats.failed(error)
