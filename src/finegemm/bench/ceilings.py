"""The most that a device can do, from which the floors follow."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from finegemm.bench import timing

MOST_BYTES = 1 << 28
SAMPLE_SECONDS = 0.05


class Ceilings(NamedTuple):
    """Per second."""

    bytes: float
    half_flops: float
    fp8_flops: float
    emulates: bool = False  # FP32 and FP64 are sure to be slower than their products of bytes

    def floor(self, kind: str, flops: int, traffic: int) -> float:
        """The least time, in seconds."""
        if self.emulates:  # products of bytes, which run as fast as FP8
            flops *= 7 if "fp32" in kind else 15 if "fp64" in kind else 1
        return max(traffic / self.bytes, flops / (self.half_flops if "bf16" in kind else self.fp8_flops))


H100 = Ceilings(3.0e12, 800e12, 1600e12, emulates=True)


def _least_seconds(call: Callable[[], object]) -> float:
    """On a CPU. A floor must hold in the machine's best moment too."""
    times: list[float] = []
    end = time.perf_counter() + SAMPLE_SECONDS
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


@functools.cache
def _cpu_flops() -> float:
    """Of torch's fastest product. Which that is depends on the processor and its maker."""
    x = torch.randn(768, 768, dtype=torch.float32, device="cpu")
    operands = [x, x.bfloat16(), *[x.to_mkldnn()] * torch.backends.mkldnn.is_available()]
    return 2 * len(x) ** 3 / min(_least_seconds(functools.partial(torch.nn.functional.linear, y, y)) for y in operands)


@functools.cache
def _cpu_bytes(size: int) -> float:
    """Of reading or of copying, whichever is faster, in a working set that fits the same caches."""
    values = torch.ones(2, size // 8, dtype=torch.float32, device="cpu")
    return values.nbytes / min(
        _least_seconds(values.sum), _least_seconds(functools.partial(values[0].copy_, values[1]))
    )


@functools.cache
def _of_gpu(device: torch.device) -> Ceilings:
    if "H100 80GB HBM3" in torch.cuda.get_device_name(device):
        return H100
    source, target = torch.ones(2, MOST_BYTES // 4, dtype=torch.float32, device=device)
    x = torch.randn(4096, 4096, dtype=torch.float16, device=device)
    seconds = timing.device_seconds({"copy": lambda i: target.copy_(source), "product": lambda i: x @ x}, 2)
    flops, has_fp8 = 2 * len(x) ** 3 / seconds["product"], torch.cuda.get_device_capability(device) >= (8, 9)
    return Ceilings(2 * source.nbytes / seconds["copy"], flops, flops * (1 + has_fp8))


def ceilings(device: torch.device, working_set: int) -> Ceilings:
    """Fixed for an H100 SXM, so that floors compare between runs. Elsewhere, the best that torch reaches."""
    if device.type == "cuda":
        return _of_gpu(device)
    size = min(max(1 << working_set.bit_length() - 1, 1 << 20), MOST_BYTES)
    return Ceilings(_cpu_bytes(size), _cpu_flops(), _cpu_flops())
