"""Timers."""

import time
from collections.abc import Callable, Sequence

import torch
from torch.profiler import ProfilerActivity, profile

from finegemm.base.torch_private import spin


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def bench(fn: Callable[[], object], num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False) -> float:
    """Mean seconds of a call. `high_precision` keeps the GPU busy while the calls are queued."""
    for _ in range(num_warmups):
        fn()
    if not torch.cuda.is_available():
        begun = time.perf_counter()
        for _ in range(num_tests):
            fn()
        return (time.perf_counter() - begun) / num_tests
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if high_precision:
        spin(20_000_000)
    start.record()
    for _ in range(num_tests):
        fn()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / num_tests


def bench_kineto(
    fn: Callable[[], object],
    kernel_names: str | Sequence[str],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """Mean seconds of the kernels whose name contains each string, or 0. Without a GPU, torch's operators count."""
    on_gpu = torch.cuda.is_available()
    filler = (
        torch.empty(torch.cuda.get_device_properties().L2_cache_size, device="cuda") if on_gpu and flush_l2 else None
    )
    fn()
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU]) as profiler:
        for _ in range(num_tests):
            if filler is not None:
                filler.zero_()
            if barrier:
                barrier()
            fn()
        _wait()
    if trace_path:
        profiler.export_chrome_trace(trace_path)

    def seconds(name: str) -> float:
        rows = [row for row in profiler.key_averages() if name in row.key]
        total = sum(row.device_time_total if on_gpu else row.cpu_time_total for row in rows)
        return total / 1e6 / max(sum(row.count for row in rows), 1)

    return seconds(kernel_names) if isinstance(kernel_names, str) else tuple(map(seconds, kernel_names))
