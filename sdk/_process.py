"""Sees to it that exits, SIGTERM and forks lose and repeat nothing, and leave the application as it was."""

import atexit
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Protocol

logger = logging.getLogger("straywatch")

_FORK_WAIT_S = 10


class Tenant(Protocol):
    def _before_exit(self) -> None:
        """Deliver what is left, in bounded time. It may be called more than once."""

    def _after_fork(self) -> None:
        """Start afresh in the child, without touching anything that the parent's threads use."""


_tenants: list[Tenant] = []
_import_lock = threading.RLock()
_finalized_in: int | None = None


def register(tenant: Tenant) -> None:
    _tenants.append(tenant)
    # An application that handles SIGTERM decides for itself whether to exit, and `atexit` then does the rest.
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        with suppress(ValueError):  # Only the main thread may set a handler.
            signal.signal(signal.SIGTERM, _on_sigterm)


def unregister(tenant: Tenant) -> None:
    with suppress(ValueError):
        _tenants.remove(tenant)


@contextmanager
def importing() -> Iterator[None]:
    """Hold forks back. A child that inherited a module half imported by another thread would wait for it for good."""
    with _import_lock:
        yield


def start_thread(name: str, target: Callable[[], None]) -> threading.Thread | None:
    thread = threading.Thread(target=target, name=f"straywatch-{name}", daemon=True)
    try:
        thread.start()
    except RuntimeError as error:  # The process is at its limit, or is exiting.
        logger.warning("straywatch: cannot start the %s thread: %s", name, error)
        return None
    return thread


def watch_for_exit() -> None:
    """Children of `multiprocessing` skip `atexit`, but run its own finalizers, which each child starts without."""
    global _finalized_in
    if _finalized_in != os.getpid() and "multiprocessing.util" in sys.modules:
        from multiprocessing import parent_process, util

        _finalized_in = os.getpid()
        util.register_after_fork(_before_exit, _finalize)
        if parent_process():
            _finalize(_before_exit)


def _finalize(callback: Callable[[], None]) -> None:
    from multiprocessing import util

    util.Finalize(None, callback, exitpriority=0)


def _before_exit() -> None:
    for tenant in list(_tenants):
        tenant._before_exit()


def _on_sigterm(number: int, frame: FrameType | None) -> None:
    if signal.getsignal(number) is not _on_sigterm:
        return  # The application's own handler is passing the signal on, and expects to carry on afterwards.
    signal.signal(number, signal.SIG_DFL)
    try:
        _before_exit()
    finally:
        signal.raise_signal(number)


def _before_fork() -> None:
    _import_lock.acquire(timeout=_FORK_WAIT_S)


def _after_fork_in_parent() -> None:
    with suppress(RuntimeError):  # The wait timed out.
        _import_lock.release()


def _after_fork_in_child() -> None:
    global _import_lock
    _import_lock = threading.RLock()
    for tenant in _tenants:
        tenant._after_fork()


atexit.register(_before_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
