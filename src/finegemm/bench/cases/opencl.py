"""FP8 products on the "opencl" back end, beside a copy and FP32 products on the same device.

Our time and the copy's come from the profiling events of launches that follow each other closely. Only the whole call's
time has the transfers, the weights' fingerprint, and the waking of a device that has idled meanwhile. CLBlast names
only the last of its kernels, so its time is the host's, with the operands already on the device. The floor is the bytes
at the bandwidth of a large copy.
"""

import ctypes
import ctypes.util
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import pyopencl as cl
import torch
from torch import Tensor

import finegemm as fg
from finegemm import reference
from finegemm.backends.opencl.device import Device, chosen
from finegemm.base import options
from finegemm.base.integers import ceil_div
from finegemm.bench import timing
from finegemm.bench.contenders import fault
from finegemm.bench.results import OURS, WHOLE_CALL, Result
from finegemm.bench.suites import Case
from finegemm.bench.workloads import COLD_BYTES, bytes_of, cloned, normal

SAMPLES, SAMPLING_SECONDS = 15, 1.0  # at most that many, and fewer if they take longer
MOST_COPIES = 64
LARGE_COPY_BYTES = 256 << 20
_ROW_MAJOR, _AS_IS, _TRANSPOSED = 101, 111, 112  # as in CBLAS


class Entrant(NamedTuple):
    error: Callable[[], float]  # makes one call, and gives its worst error as a share of what is allowed
    clocks: dict[str, Callable[[], float]]  # by mode; each gives the seconds of one more call


def _device() -> Device:
    return chosen(options.current().opencl_device)


def device_name() -> str:
    handle = _device().handle
    return f"{handle.name.strip()} by OpenCL ({handle.platform.name.strip()}, {handle.max_compute_units} units)"


def seconds_of(*events: Any) -> float:
    cl.wait_for_events(events)
    return max(sum(event.profile.end - event.profile.start for event in events), 1) / 1e9


def _median(clock: Callable[[], float]) -> float:
    samples, deadline = [clock()], time.perf_counter() + SAMPLING_SECONDS
    while len(samples) < SAMPLES and time.perf_counter() + samples[-1] < deadline:
        samples.append(clock())
    return statistics.median(samples)


def _copies(size: int) -> int:
    """Used in turn, they are never in a cache."""
    return min(ceil_div(int(COLD_BYTES), size), MOST_COPIES)


def _buffer(device: Device, values: Tensor) -> Any:
    buffer = cl.Buffer(device.queue.context, cl.mem_flags.READ_WRITE, values.nbytes)
    cl.enqueue_copy(device.queue, buffer, values.numpy())
    return buffer


def _read(device: Device, buffer: Any, into: Tensor) -> Tensor:
    cl.enqueue_copy(device.queue, into.numpy(), buffer)
    return into


def _ours(device: Device, x: fg.Quantized, w: fg.Quantized, expected: reference.Expected) -> Entrant:
    out = torch.empty(expected.exact.shape, dtype=torch.bfloat16)
    copies = [cloned(w) for _ in range(_copies(bytes_of(w)))]
    weights = itertools.cycle(copies)

    def call() -> Tensor:
        return fg.matmul(x, next(weights).mT, out=out, backend="opencl")

    def error() -> float:
        for w in copies:  # they are found unchanged
            fg.matmul(x[:1], w.mT, backend="opencl")
        out.fill_(torch.nan)
        return expected.worst_error(call())

    def whole_call() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    def launches() -> list[Callable[[], Any]]:
        device.recording = []
        try:
            call()
            return device.recording
        finally:
            device.recording = None

    turns = itertools.cycle([launches() for _ in copies])
    return Entrant(error, {"plain": lambda: seconds_of(*(again() for again in next(turns))), WHOLE_CALL: whole_call})


def _copy(device: Device, size: int) -> Entrant:
    """It reads that many bytes, and writes as many."""
    values = torch.randint(256, (size,), dtype=torch.uint8)
    pairs = [(_buffer(device, torch.zeros_like(values)), _buffer(device, values)) for _ in range(_copies(2 * size))]
    turns = itertools.cycle(pairs)

    def clock() -> float:
        return seconds_of(cl.enqueue_copy(device.queue, *next(turns)))

    def error() -> float:
        for _ in pairs:
            clock()
        return 0.0 if torch.equal(_read(device, pairs[0][0], torch.empty_like(values)), values) else torch.inf

    return Entrant(error, {"plain": clock})


@functools.cache
def copy_bandwidth(device: Device) -> float:
    """Bytes read and written in a second."""
    size = min(LARGE_COPY_BYTES, device.limits.buffer_bytes)
    return 2 * size / _median(_copy(device, size).clocks["plain"])


@functools.cache
def _sgemm() -> Any:
    """CLBlast's, if that loads."""
    try:
        function = ctypes.CDLL(ctypes.util.find_library("clblast") or "libclblast.so.1").CLBlastSgemm
    except OSError:
        return None
    size, pointer, number = ctypes.c_size_t, ctypes.c_void_p, ctypes.c_float
    matrix = pointer, size, size  # a buffer, an offset and a pitch
    function.argtypes = *[ctypes.c_int] * 3, *[size] * 3, number, *matrix, *matrix, number, *matrix, pointer, pointer
    return function


def _clblast(device: Device, x: Tensor, w: Tensor, expected: reference.Expected) -> Entrant:
    (m, k), n, queue = x.shape, len(w), ctypes.c_void_p(device.queue.int_ptr)
    a, out = _buffer(device, x), _buffer(device, torch.zeros(m, n))
    weights = itertools.cycle([_buffer(device, w) for _ in range(_copies(w.nbytes))])

    def clock() -> float:
        operands, start = (a.int_ptr, 0, k, next(weights).int_ptr, 0, k), time.perf_counter()
        shape, result = (_ROW_MAJOR, _AS_IS, _TRANSPOSED, m, n, k), (out.int_ptr, 0, n)
        if status := _sgemm()(*shape, 1.0, *operands, 0.0, *result, ctypes.byref(queue), None):
            raise RuntimeError(f"status {status}")
        device.queue.finish()
        return time.perf_counter() - start

    def error() -> float:
        clock()
        return expected.worst_error(_read(device, out, torch.empty(m, n)))

    return Entrant(error, {"plain": clock})


def _same_gpu(device: Device) -> torch.device | None:
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    return torch.device("cuda", names.index(name)) if (name := device.handle.name.strip()) in names else None


def _cublas(gpu: torch.device, x: Tensor, w: Tensor, expected: reference.Expected) -> Entrant:
    a, weights = x.to(gpu), [w.to(gpu) for _ in range(_copies(w.nbytes))]
    out = a.new_empty(len(x), len(w))

    def call(i: int) -> Tensor:
        return torch.mm(a, weights[i].mT, out=out)

    with torch.cuda.device(gpu):
        graph = timing.capture(call, len(weights))

    def clock() -> float:
        with torch.cuda.device(gpu):
            return timing.replay_seconds(graph) / len(weights)

    return Entrant(lambda: expected.worst_error(call(0).cpu()), {"plain": clock})


def measure(case: Case) -> Result:
    (m, n, k), device, cpu = case.shape, _device(), torch.device("cpu")
    x = fg.quantize(normal((m, k), cpu, 0), backend="opencl")
    w = fg.quantize(normal((n, k), cpu, 1), (128, 128), backend="opencl")
    expected, traffic = reference.matmul(x, w.mT), bytes_of(x) + bytes_of(w) + 2 * m * n
    with fg.monitor() as report:
        fg.matmul(x, w.mT, backend="opencl")

    def widened() -> tuple[Tensor, Tensor, reference.Expected]:
        return x.dequantize().contiguous(), w.dequantize().contiguous(), expected

    makers = {OURS: lambda: _ours(device, x, w, expected), "copy": lambda: _copy(device, traffic // 2)}
    if _sgemm():
        makers["CLBlast FP32"] = lambda: _clblast(device, *widened())
    if gpu := _same_gpu(device):
        makers["cuBLAS FP32"] = lambda: _cublas(gpu, *widened())

    us = {}

    def timed_if_right(name: str) -> float:
        entrant = makers[name]()  # one at a time, which a small device has room for
        if (error := entrant.error()) <= 1:
            us[name] = {mode: round(_median(clock) * 1e6, 3) for mode, clock in entrant.clocks.items()}
        return error

    left_out = {name: why for name in makers if (why := fault(name, functools.partial(timed_if_right, name)))}
    kernel, floor_us = report.rows[0].kernel, round(traffic / copy_bandwidth(device) * 1e6, 3)
    return Result(case.suite, case.kind, [m, n, k], kernel, 2 * m * n * k, traffic, floor_us, us, left_out)
