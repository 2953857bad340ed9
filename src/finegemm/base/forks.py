"""Keeps a fork out of another thread's set-up. The child would inherit its locks and half-done imports for good."""

import concurrent.futures.thread  # noqa: F401 (its hook must run after ours, since set-up may use a pool)
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

_changed = threading.Condition()
_busy: list[int] = []  # threads, once for each block that they are in


@contextmanager
def delayed(lock: AbstractContextManager[Any] | None = None) -> Iterator[None]:
    """Forks by other threads wait for the end of the block, which holds any `lock`."""
    with _changed:
        _busy.append(threading.get_ident())
    try:
        with lock or nullcontext():
            yield
    finally:
        with _changed:
            _busy.remove(threading.get_ident())
            _changed.notify_all()


def _wait_for_others() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_busy) <= {threading.get_ident()})


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_wait_for_others, after_in_parent=_changed.release, after_in_child=_changed.release)
