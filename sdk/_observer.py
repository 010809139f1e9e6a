"""Runs a user's sink or callback on a thread of its own, where raising, hanging or dawdling hurts nobody else."""

import threading
import time
from collections.abc import Awaitable, Callable
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal

from straywatch._backlog import Backlog
from straywatch._process import importing, start_thread
from straywatch._settings import Settings
from straywatch._stats import Stats, Trouble

if TYPE_CHECKING:
    import asyncio

SINK_THREAD = "straywatch-sink"

_BATCH_BYTES = 64 * 1024
_STUCK_S = 1.0
_TROUBLES: dict[str, tuple[Trouble, Trouble]] = {
    "sink": ("sink_errors", "sink_dropped"),
    "callback": ("callback_errors", "callback_dropped"),
}


class Observer:
    """`prepare` turns a queued item into what `observe` gets, or into None to skip it. `observe` may be async."""

    def __init__(
        self,
        role: Literal["sink", "callback"],
        observe: Callable[[Any], object],
        prepare: Callable[[Any], Any],
        settings: Settings,
        stats: Stats,
    ) -> None:
        self.backlog: Backlog[Any] = Backlog(settings.max_queue_size, settings.max_queue_bytes, self._wake)
        self.thread: threading.Thread | None = None
        self._role, self._observe, self._prepare, self._stats = role, observe, prepare, stats
        self._name = f"{role} {getattr(observe, '__qualname__', type(observe).__name__)}"
        self._calls: SimpleQueue[bool] = SimpleQueue()
        self._unstarted = threading.Lock()
        self._busy_since: float | None = None
        self._runner: asyncio.Runner | None = None

    def put(self, item: Any, size: int) -> None:
        if not self.backlog.put(item, size):
            self._stats.count(_TROUBLES[self._role][1], f"{self._name} is too slow, and misses records")

    def is_stuck(self) -> bool:
        since = self._busy_since
        return since is not None and time.monotonic() - since > _STUCK_S

    def close(self) -> None:
        self._calls.put(False)

    def _wake(self) -> None:
        self._calls.put(True)
        if self._unstarted.acquire(blocking=False):
            self.thread = start_thread(self._role, self._run)

    def _run(self) -> None:
        while self._calls.get():
            while batch := self.backlog.take(_BATCH_BYTES):
                for item in batch:
                    self._handle(item)
                    self.backlog.finished += 1
                self.backlog.done(0)
        if self._runner:
            self._runner.close()

    def _handle(self, item: Any) -> None:
        try:
            if (prepared := self._prepare(item)) is not None:
                self._busy_since = time.monotonic()
                if (result := self._observe(prepared)) is not None and isinstance(result, Awaitable):
                    self._await(result)
        except BaseException as error:  # Even `sys.exit` in a sink must not end this thread.
            self._stats.count(_TROUBLES[self._role][0], f"{self._name} raised {type(error).__name__}")
        self._busy_since = None

    def _await(self, result: Awaitable[object]) -> None:
        if self._runner is None:
            with importing():
                import asyncio
            self._runner = asyncio.Runner()
        self._runner.get_loop().run_until_complete(result)
