"""Runs a kernel on torch's number of threads."""

import contextlib
import ctypes
import os
import threading
from array import array
from collections.abc import Callable
from pathlib import Path

import torch

from finegemm.backends.cpu.compiler import Kernel
from finegemm.base.torch_private import EXTENSION_FILE

# The least work, in multiplications or what takes as long, for which more threads pay.
WORTH_WAKING, WORTH_STARTING = 100_000, 8_000_000
_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process


def _was_forked() -> bool:
    with contextlib.suppress(OSError, IndexError, ValueError):
        return bool(int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC)
    return False


def _torchs_team() -> Callable[..., None] | None:
    """OpenMP's call that runs a function on each thread. After an operation of torch's those threads spin for a
    while, so they start at once, and any others would have to fight them for the cores."""
    try:
        parallel = ctypes.CDLL(EXTENSION_FILE).GOMP_parallel
    except (AttributeError, OSError):
        return None
    parallel.argtypes, parallel.restype = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint], None
    return parallel


def _leave_the_team() -> None:
    global team
    team = None


# In a forked child, OpenMP would wait for ever for its parent's threads.
team = None if _was_forked() else _torchs_team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_the_team)


def run(kernel: Kernel, record: "array[int]", work: int, memory: object) -> None:
    """Each thread calls the kernel with the record's address. From WORTH_STARTING on, `memory` must own all else that
    the kernel touches."""
    address = record.buffer_info()[0]
    if work < WORTH_WAKING or (count := torch.get_num_threads()) == 1:
        kernel.function(address)
    elif team:
        team(kernel.address, address, count, 0)  # all of them, since a smaller team ends the others
    else:
        _on_new_threads(kernel, min(count, 1 + work // WORTH_STARTING), record, memory)


def _on_new_threads(kernel: Kernel, count: int, record: "array[int]", memory: object) -> None:
    def work(_: object) -> None:
        """Holds on to the memory, in case an interrupt ends the wait for it."""
        kernel.function(record.buffer_info()[0])

    helpers = [threading.Thread(target=work, args=[memory]) for _ in range(count - 1)]
    for helper in helpers:
        helper.start()
    work(memory)
    for helper in helpers:
        helper.join()
