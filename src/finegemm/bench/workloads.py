"""What the cases' operands share: random values, and enough copies of the weights that none stays in a cache."""

import copy
import functools
from typing import Any

import torch

import finegemm as fg
from finegemm import reference
from finegemm.base.integers import ceil_div
from finegemm.bench.ceilings import H100
from finegemm.bench.suites import Case

GRAPH_SECONDS, LAUNCH_SECONDS = 0.002, 3e-6
COLD_BYTES = 200e6  # the copies of the weights add up to at least this, several times any L2
MOST_COPIES = 500
LEAST_COLD_CPU_BYTES, MOST_CPU_FLOPS = 2e6, 4e9


def copies_for(kind: str, flops: int, traffic: int, size: int, seconds: float, device: torch.device) -> int:
    """How many of `size` bytes: one for each call of a graph that lasts `seconds`.

    If a graph came back to a copy, prefetched lines would still be in L2.
    """
    if device.type != "cuda":
        return 1
    calls = seconds / (H100.floor(kind, flops, traffic) + LAUNCH_SECONDS)
    room = torch.cuda.get_device_properties(device).total_memory // 8 // size
    return max(min(max(ceil_div(int(COLD_BYTES), size), round(calls)), MOST_COPIES, room), 1)


def cpu_copies_for(flops: int, size: int) -> int:
    """Enough that each has left the caches when its turn comes again.

    Small weights are measured in the cache, and a product that is bound by arithmetic needs few copies.
    """
    if size < LEAST_COLD_CPU_BYTES:
        return 1
    return min(ceil_div(int(COLD_BYTES), size), ceil_div(int(MOST_CPU_FLOPS), flops))


def cloned(x: Any) -> Any:
    """Of a tensor or a Quantized."""
    if isinstance(x, torch.Tensor):
        return x.clone()
    duplicate = copy.copy(x)
    duplicate._data, duplicate._scales = x._data.clone(), x._scales.clone()
    return duplicate


def normal(shape: tuple[int, ...], device: torch.device, seed: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16, generator=torch.Generator(device).manual_seed(seed))


def bytes_of(x: torch.Tensor | fg.Quantized) -> int:
    return x.data.nbytes + x.scales.nbytes if isinstance(x, fg.Quantized) else x.nbytes


class ProductWorkload:
    """out = x @ w.mT for any w of `weights`, which are equal. The kind "wgrad" adds to `out`."""

    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        m, n, k = case.shape
        self.kind, self.accumulates = case.kind, case.kind == "wgrad"
        self.float_x = normal((m, k), device, 0)
        self.x: Any = self.float_x if case.kind == "bf16" else fg.quantize(self.float_x)
        w = normal((n, k), device, 1)
        self.out = torch.zeros(m, n, dtype=torch.float32 if self.accumulates else torch.bfloat16, device=device)
        self.flops = 2 * m * n * k
        block = (1, 128) if self.accumulates else (128, 128)

        def new_weights() -> Any:
            return w.clone() if case.kind == "bf16" else fg.quantize(w, block)

        weight_bytes = bytes_of(new_weights())
        self.bytes = bytes_of(self.x) + weight_bytes + self.out.nbytes * (1 + self.accumulates)
        self.copies = copies_for(case.kind, self.flops, self.bytes, weight_bytes, seconds, device)
        if device.type == "cpu" and seconds:
            self.copies = cpu_copies_for(self.flops, weight_bytes)
        self.weights = [new_weights() for _ in range(self.copies)]

    @functools.cached_property
    def expected(self) -> reference.Expected:
        return reference.matmul(self.x, self.weights[0].mT, *[self.out.new_ones(())] * self.accumulates)
