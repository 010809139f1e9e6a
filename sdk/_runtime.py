"""Everything that belongs to one process: queues, threads and timers. A forked child gets a new one."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from straywatch import _process, _transport
from straywatch._alerts import Fresh, LocalAlert, Subscription
from straywatch._backlog import Backlog
from straywatch._chains import ChainWriter, seals
from straywatch._observer import Observer
from straywatch._outbox import Outbox
from straywatch._settings import Settings
from straywatch._stats import Flushed, Stats
from straywatch._values import Values
from straywatch.keys import SigningKey
from straywatch.sinks import Sink, level_filter
from straywatch.streams.fields import Json

if TYPE_CHECKING:
    from straywatch._event import TraceEvent
    from straywatch._session import Session

PENDING_AFTER_S = 10.0
SEAL_EVERY_S = 30.0
RESERVE = 1024
"""Places past the queue's bound for ends and seals, which say what was dropped."""

_SEAL_LINGER_S = 0.05
_MAX_UNSEALED = 16_384
_MAX_IMPLICIT_SESSIONS = 4096
_MAX_AGENTS = 10_000
_ALERT_BYTES = 1024


@dataclass(frozen=True)
class Setup:
    """What `init` decided."""

    settings: Settings
    values: Values
    signing_key: SigningKey | None
    sinks: Sequence[Sink]
    callbacks: list[Callable[[Any], object]]
    clock: Callable[[], float] | None


class Runtime:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.settings, self.values = setup, setup.settings, setup.values
        self.stats = Stats()
        self.now, self.timer = setup.clock or time.time, setup.clock or time.perf_counter
        self.outbox = None
        if _transport.is_configured(self.settings):
            self.outbox = Outbox(self.settings, self.stats, self._on_fleet_alert)
        self.sinks = [
            Observer("sink", sink.write, level_filter(sink, self.settings.level), self.settings, self.stats)
            for sink in setup.sinks
        ]
        self.closed = False
        self.open_calls: dict[TraceEvent, None] = {}
        self.suspended: dict[TraceEvent, Callable[[], None]] = {}
        """How to end each generator that is waiting for its consumer. Python closes them only after the last flush."""
        self.implicit: dict[str, Session] = {}
        """The sessions that `trace` opened by itself, by the prefix of their node ids."""
        self.promotable: WeakValueDictionary[str, Session] = WeakValueDictionary()
        self.unsealed: dict[ChainWriter, None] = {}
        self._ended: dict[ChainWriter, None] = {}
        self._being_sealed: dict[ChainWriter, None] = {}  # SIGTERM may interrupt a flush, and must finish its work.
        self._agents: dict[str, None] = {}
        self._callbacks: list[Observer] = []
        self._subscriptions: dict[Subscription, Observer] = {}
        self._sealing = threading.RLock()
        self._sealed_at = self.timer()
        self._calls: SimpleQueue[bool] = SimpleQueue()
        self._unstarted = threading.Lock()
        for callback in setup.callbacks:
            self.add_callback(callback)

    def start(self) -> None:
        """Called for each session. No thread runs before the first, so a server may fork freely until then."""
        if self._unstarted.acquire(blocking=False):
            _process.watch_for_exit()
            if not self.setup.clock:
                _process.start_thread("timers", self._keep_time)

    def publish(self, key: str, data: bytes, *, is_sent: bool = True, reserve: int = 0) -> None:
        """Hand out a record that is in no chain."""
        for sink in self.sinks:
            sink.put(data, len(data))
        if is_sent and self.outbox and not self.outbox.traces.put((key, data), len(data), reserve):
            self.count_drop()

    def count_drop(self) -> None:
        why = self.outbox and self.outbox.problem
        self.stats.count("dropped", "the queue is full, so traces are dropped" + (f": {why}" if why else ""))

    def add_agent(self, agent_id: str) -> None:
        if agent_id not in self._agents:
            self._agents[agent_id] = None
            if len(self._agents) > _MAX_AGENTS:
                self._agents.pop(next(iter(self._agents)), None)

    def add_implicit(self, prefix: str, session: "Session") -> None:
        self.implicit[prefix] = session
        if len(self.implicit) > _MAX_IMPLICIT_SESSIONS:
            self.stats.count("sessions_evicted", "too many sessions that `trace` opened; the oldest is ended")
            with suppress(KeyError, RuntimeError):  # Another thread is doing the same.
                self.implicit.pop(next(iter(self.implicit))).end()

    # Alerts

    def add_callback(self, callback: Callable[[Any], object]) -> None:
        self._callbacks.append(self._alert_observer(callback))

    def subscribe(self, agent_id: str | None, timeout: float | None) -> Subscription:
        subscription = Subscription(self.stats, timeout, self._unsubscribe)
        self._subscriptions[subscription] = self._alert_observer(
            lambda alert: subscription._offer(alert) if agent_id in (None, alert.agent_id) else None
        )
        if self.outbox:
            self.outbox.wake()
        return subscription

    def alert(self, found: LocalAlert | Json, *, is_ours: bool = True) -> None:
        for observer in [*(self._callbacks if is_ours else ()), *self._subscriptions.values()]:
            observer.put(found, _ALERT_BYTES)

    def _alert_observer(self, callback: Callable[[Any], object]) -> Observer:
        if self.outbox:
            self.outbox.listen()
        return Observer("callback", callback, Fresh(self.settings.anomaly_threshold), self.settings, self.stats)

    def _unsubscribe(self, subscription: Subscription) -> None:
        if observer := self._subscriptions.pop(subscription, None):
            observer.close()

    def _on_fleet_alert(self, alert: Json) -> None:
        if type(alert) is dict:
            if session := self.promotable.get(str(alert.get("sessionId"))):
                session.promote("anomaly")
            self.alert(alert, is_ours=str(alert.get("agentId")) in self._agents)

    # Timers

    def seal_soon(self, chain: ChainWriter) -> None:
        """Seal a chain that has ended, together with others that end about now."""
        if self.unsealed.pop(chain, False) is None:
            self._ended[chain] = None
            if len(self._ended) + len(self.unsealed) > _MAX_UNSEALED:
                self._seal(everything=True)
            elif self._calls.empty():
                self._calls.put(True)

    def _keep_time(self) -> None:
        ticked_at = time.monotonic()
        while not self.closed:
            with suppress(Empty):
                self._calls.get(timeout=1)
                time.sleep(_SEAL_LINGER_S)
            if time.monotonic() - ticked_at >= 1:
                ticked_at = time.monotonic()
                self._tick()
            self._seal(everything=self.timer() - self._sealed_at >= SEAL_EVERY_S)

    def _tick(self) -> None:
        now = self.timer()
        for call in list(self.open_calls):
            if now - call._started >= PENDING_AFTER_S and self.open_calls.pop(call, False) is None:
                call._announce()
        for session in list(self.implicit.values()):
            if session.is_idle(now):
                session.end()

    def _seal(self, *, everything: bool) -> None:
        if not (key := self.setup.signing_key):
            return
        with self._sealing:  # So that `flush` cannot return while the timer's seals are still to be queued.
            for waiting in (self._ended, self.unsealed) if everything else (self._ended,):
                for chain in list(waiting):
                    self._being_sealed[chain] = None
                    waiting.pop(chain, None)
            if everything:
                self._sealed_at = self.timer()
            try:
                for chain, data in seals(list(self._being_sealed), key, int(self.now() * 1000)):
                    self.publish(chain.session_id, data, is_sent=chain.is_sent, reserve=2 * RESERVE)
            except Exception as error:
                self.stats.failed(error)
            self._being_sealed.clear()

    # Leaving

    def flush(self, timeout: float, *, leaving: bool = False) -> Flushed:
        """Wait for what was recorded before now. When leaving, a sink that hangs is not waited for."""
        deadline = time.monotonic() + timeout
        if leaving:
            for end in list(self.suspended.values()):
                end()
            for session in list(self.implicit.values()):
                session.end()
        self._tick()
        self._seal(everything=True)
        observers = [o for o in self._observers() if o.thread is not threading.current_thread()]
        observed = [(observer, _countdown(observer.backlog)) for observer in observers]
        traces = _countdown(self.outbox.traces) if self.outbox else int
        facts = _countdown(self.outbox.facts.backlog) if self.outbox else int
        pause = 0.0002
        while traces() or facts() or any(left() and not (leaving and o.is_stuck()) for o, left in observed):
            if (remaining := deadline - time.monotonic()) <= 0:
                break
            time.sleep(min(pause, remaining))  # Polling takes no lock, so it is safe in a signal handler.
            pause = min(1.5 * pause, 0.01)
        lost = self.stats.dropped + self.stats.facts_lost
        return Flushed(traces(), facts(), sum(left() for _, left in observed), lost)

    def close(self, timeout: float) -> None:
        self.closed = True
        self._calls.put(False)
        for subscription in list(self._subscriptions):
            subscription.close()
        for observer in self._observers():
            observer.close()
        if self.outbox:
            self.outbox.close(timeout)

    def _observers(self) -> list[Observer]:
        return [*self.sinks, *self._callbacks, *self._subscriptions.values()]


def _countdown(backlog: Backlog[Any]) -> Callable[[], int]:
    """How many of the items that are in the backlog now are still there."""
    return partial(lambda target: max(0, target - backlog.finished), backlog.accepted)
