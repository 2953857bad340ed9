"""The operands of a case, the same for every contender."""

from typing import Any

import torch

import finegemm as fg
from finegemm.base.integers import ceil_div
from finegemm.base.quantized import Block
from finegemm.bench.suites import Case

COLD_BYTES = 200e6  # the copies of the weights add up to this, several times any L2
MOST_COPIES = 500


def _copies(size: int, device: torch.device) -> int:
    return min(ceil_div(int(COLD_BYTES), size), MOST_COPIES) if device.type == "cuda" else 1


def _normal(shape: tuple[int, ...], device: torch.device, seed: int) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=torch.bfloat16, generator=torch.Generator(device).manual_seed(seed))


class ProductWorkload:
    """out = x @ w.mT for any w of `weights`, which are equal. The kind "wgrad" adds to `out`."""

    def __init__(self, case: Case, device: torch.device) -> None:
        m, n, k = case.shape
        self.kind, self.accumulates = case.kind, case.kind == "wgrad"
        self.x: Any = _normal((m, k), device, 0)
        w = _normal((n, k), device, 1)
        self.out = torch.zeros(m, n, dtype=torch.float32 if self.accumulates else torch.bfloat16, device=device)
        self.flops = 2 * m * n * k
        self.bytes = self.out.nbytes * (1 + self.accumulates)
        self.weights: list[Any]
        if case.kind == "bf16":
            self.weights = [w.clone() for _ in range(_copies(w.nbytes, device))]
            self.bytes += self.x.nbytes + w.nbytes
        else:
            block = (1, 128) if self.accumulates else (128, 128)
            self.x = fg.quantize(self.x)
            self.weights = [fg.quantize(w, block) for _ in range(1 if case.kind == "host" else _copies(n * k, device))]
            self.bytes += sum(q.data.nbytes + q.scales.nbytes for q in (self.x, self.weights[0]))
        self.copies = len(self.weights)


class QuantizeWorkload:
    """Any x of `inputs`, which are equal, into `out`."""

    def __init__(self, case: Case, device: torch.device) -> None:
        rows, columns = case.kind.split()[1].split("x")
        self.block: Block = int(rows), int(columns)
        x = _normal(case.shape, device, 0)
        self.inputs = [x.clone() for _ in range(_copies(x.nbytes, device))]
        self.out = fg.quantize(x, self.block)
        self.flops = 0
        self.bytes = x.nbytes + self.out.data.nbytes + self.out.scales.nbytes
        self.copies = len(self.inputs)
