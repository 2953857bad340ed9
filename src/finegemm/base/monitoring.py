"""`monitor()`: what a workload ran, and how fast."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from finegemm.base import forks


class Work(NamedTuple):
    """What one call does."""

    operation: str
    shape: tuple[int, ...]
    dtype: str
    backend: str
    kernel: str
    flops: int
    bytes: int
    moduli: int = 0


@dataclass
class Call:
    """One that is being timed. Its route may show only as it runs."""

    work: Work


@dataclass
class Row:
    """All calls of one operation on one shape by one kernel."""

    operation: str
    shape: tuple[int, ...]
    dtype: str
    backend: str
    kernel: str
    flops: int  # of one call
    bytes: int  # of one call
    moduli: int = 0  # of an emulated product
    calls: int = 0
    captured: int = 0  # calls recorded into a CUDA graph, which have no time
    seconds: float = 0.0
    compile_seconds: float = 0.0

    @property
    def tflops(self) -> float:
        return self._rate(self.flops) / 1e12

    @property
    def gb_per_s(self) -> float:
        return self._rate(self.bytes) / 1e9

    def _rate(self, per_call: int) -> float:
        return per_call * (self.calls - self.captured) / self.seconds if self.seconds else 0.0


class Report:
    """Print it, or read `rows`."""

    def __init__(self) -> None:
        self._rows: dict[Work, Row] = {}
        self._running: deque[tuple[Row, torch.cuda.Event, torch.cuda.Event]] = deque()
        self._lock = threading.Lock()

    @property
    def rows(self) -> list[Row]:
        """Most time first. Waits for the calls that are still running on a GPU."""
        with forks.delayed(self._lock):
            self._collect(keep=0)
            return sorted(map(replace, self._rows.values()), key=lambda row: -row.seconds)

    def __str__(self) -> str:
        table = [("operation", "shape", "dtype", "calls", "ms", "TFLOPS", "GB/s", "compile s", "back end", "kernel")]
        table += [
            (
                *(row.operation, "x".join(map(str, row.shape)), row.dtype, str(row.calls)),
                *(f"{row.seconds * 1e3:.3f}", f"{row.tflops:.2f}", f"{row.gb_per_s:.1f}", f"{row.compile_seconds:.2f}"),
                *(row.backend, row.kernel),
            )
            for row in self.rows
        ]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in table)

    def _row(self, work: Work) -> Row:
        return self._rows.setdefault(work, Row(*work))

    def _collect(self, keep: int) -> None:
        while len(self._running) > keep:
            row, start, end = self._running.popleft()
            end.synchronize()
            row.seconds += start.elapsed_time(end) / 1e3


# The operations test this list, and do nothing more while it is empty.
active: list[Report] = []
# A launch queue is far shorter than this, so the oldest events have passed and waiting for them is free.
_MOST_EVENTS = 4096


@contextmanager
def monitor() -> Iterator[Report]:
    """Reports the calls that any thread makes inside the `with` block."""
    report = Report()
    active.append(report)
    try:
        yield report
    finally:
        active.remove(report)


def note_compilation(work: Work, seconds: float) -> None:
    for report in list(active):
        with forks.delayed(report._lock):
            report._row(work).compile_seconds += seconds


@contextmanager
def timed(work: Work, device: torch.device) -> Iterator[Call]:
    """Adds one call to every active report."""
    call, captured, events, seconds = Call(work), False, None, 0.0
    if device.type == "cuda":
        with torch.cuda.device(device):
            captured = torch.cuda.is_current_stream_capturing()
            if captured:
                yield call
            else:
                events = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                events[0].record()
                yield call
                events[1].record()
    else:
        start = time.perf_counter()
        yield call
        seconds = time.perf_counter() - start
    for report in list(active):
        with forks.delayed(report._lock):
            row = report._row(call.work)
            row.calls += 1
            row.captured += captured
            row.seconds += seconds
            if events:
                report._running.append((row, *events))
                report._collect(keep=_MOST_EVENTS)
