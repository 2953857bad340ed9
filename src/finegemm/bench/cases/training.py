"""Layers in training: a forward and a backward pass, with all quantising, beside the same in BF16."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm.base import torch_private
from finegemm.bench.cases.grouped import group_sizes
from finegemm.bench.contenders import Contender, in_each_mode
from finegemm.bench.results import OURS
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call
from finegemm.bench.workloads import normal

BF16 = "BF16"
# Of a result's norm. Rounding both operands to FP8 costs about 4% in each product that leads to it.
TOLERANCE = 0.1


def relative_error(results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float = TOLERANCE) -> float:
    """The worst of any pair, as a share of what is allowed."""
    pairs = zip(results, expected, strict=True)
    shares = [(x - y).norm(dtype=torch.float32) / y.norm(dtype=torch.float32) for x, y in pairs]
    return torch.stack(shares).nan_to_num(nan=torch.inf).max().item() / tolerance


def _swiglu(inner: Tensor) -> Tensor:
    gate, up = inner.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


class Workload:
    """The shape is tokens, N and K; or experts, their mean rows, H and I."""

    copies = 1

    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        self.peers: dict[str, Callable[[], Tensor]]
        self.ours: Callable[[], Tensor]
        layer: Any
        _, kind, *choice = case.kind.split()
        if kind != "experts":
            tokens, n, k = case.shape
            layer = fg.nn.Linear(k, n, False, device, torch.bfloat16)
            if kind == "frozen":
                layer = fg.convert(layer, format=choice[0])
            weight = layer.weight if layer.trainable else layer.weight.dequantize()
            self.flops = 2 * (2 + layer.trainable) * tokens * n * k
            self.ours, self.peers = lambda: layer(x), {BF16: lambda: torch.nn.functional.linear(x, weight)}
        else:
            (count, _, k, inner), sizes = case.shape, group_sizes(case)
            tokens, n, offs = sum(sizes), k, torch.tensor(sizes, device=device).cumsum(0).int()
            layer, self.flops = fg.nn.Experts(count, k, inner, device, torch.bfloat16), 18 * tokens * k * inner

            def with_torch(swiglu: Callable[[Tensor], Tensor]) -> Callable[[], Tensor]:
                first, second = layer.gate_up_proj, layer.down_proj
                return lambda: torch_private.grouped_mm(
                    swiglu(torch_private.grouped_mm(x, first.mT, offs)), second.mT, offs
                )

            self.ours, self.peers = lambda: layer(x, offs=offs), {BF16: with_torch(_swiglu)}
            if device.type == "cuda":
                self.peers[f"{BF16} compiled SwiGLU"] = with_torch(torch.compile(_swiglu, dynamic=False))
        if choice and layer.trainable:
            layer.recipe = choice[0]
        x, self.gradient = normal((tokens, k), device, 0).requires_grad_(), normal((tokens, n), device, 1)
        self.inputs = x, *layer.parameters()
        self.bytes = 2 * (self.gradient.nbytes + sum(tensor.nbytes for tensor in (*self.inputs, *layer.buffers())))

    def step(self, forward: Callable[[], Tensor], i: int = 0) -> tuple[Tensor, ...]:
        result = forward()
        return result.detach(), *torch.autograd.grad(result, self.inputs, self.gradient)


def contenders(work: Workload) -> list[Contender]:
    expected = work.step(work.peers[BF16])

    def check(call: Call) -> float:
        return relative_error(call(0), expected)

    peers = [Contender(name, "plain", partial(work.step, forward), check) for name, forward in work.peers.items()]
    return in_each_mode(OURS, partial(work.step, work.ours), check, work.gradient.device) + peers
