"""What the cases' operands share: random values, and enough copies of the weights that none stays in a cache."""

import copy
from collections.abc import Sequence
from typing import Any

import torch

import finegemm as fg
from finegemm.base.integers import ceil_div, round_up
from finegemm.bench.ceilings import H100

GRAPH_SECONDS, LAUNCH_SECONDS = 0.002, 3e-6
COLD_BYTES = 200e6  # the copies of the weights add up to at least this, several times any L2
MOST_COPIES = 500
LEAST_COLD_CPU_BYTES, MOST_CPU_FLOPS = 2e6, 4e9
ALIGNMENT = 512  # that of torch's allocations on a GPU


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
    duplicate._parts = tuple(part.clone() for part in x._parts)
    return duplicate


def copied(tensors: Sequence[torch.Tensor], count: int) -> list[tuple[torch.Tensor, ...]]:
    """So many copies of the tensors. Those of each share one allocation, since hundreds would take long to make."""

    def copies(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
        x = x.detach().clone()  # which leaves no gaps
        pool = x.new_empty(count, round_up(max(x.nbytes, 1), ALIGNMENT), dtype=torch.uint8)
        pool[:, : x.nbytes] = x.as_strided([x.numel()], [1]).view(torch.uint8)
        pool = pool.view(x.dtype)
        return pool.as_strided((count, *x.shape), (pool.shape[1], *x.stride())).unbind()

    return list(zip(*map(copies, tensors), strict=True))


def normal(shape: tuple[int, ...], device: torch.device, seed: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16, generator=torch.Generator(device).manual_seed(seed))


def bytes_of(x: torch.Tensor | fg.Quantized) -> int:
    return sum(part.nbytes for part in x._parts) if isinstance(x, fg.Quantized) else x.nbytes
