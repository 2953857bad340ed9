"""A Mixture-of-Experts layer: its operands, `moe`, and the same layer built round DeepGEMM."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm import reference
from finegemm.base.integers import round_up
from finegemm.base.quantized import FP8
from finegemm.bench.contenders import Contender, has_deepgemm, in_mode, modes
from finegemm.bench.grouped import PADDING
from finegemm.bench.results import OURS, PARTIAL_PEER
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call
from finegemm.bench.workloads import bytes_of, cloned, copies_for, normal

MASKED_TOKENS = 512  # up to here DeepGEMM's masked layout is its faster one


class MixtureWorkload:
    """A BF16 x through any of `layers`, which are equal. Each token has top_k different experts, drawn evenly."""

    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        tokens, top_k, experts, hidden, inner = case.shape
        self.x = normal((tokens, hidden), device, 0)
        chances = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0)).to(device)
        scores, self.ids = chances.topk(top_k)
        self.weights, self.out = scores.softmax(1), torch.empty_like(self.x)
        shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        layer = [fg.quantize(normal(shape, device, shape[1]).div_(shape[2] ** 0.5), (128, 128)) for shape in shapes]
        layer_bytes = sum(map(bytes_of, layer))
        self.flops = 6 * tokens * top_k * hidden * inner
        self.bytes = layer_bytes * len(self.ids.unique()) // experts + 2 * self.x.nbytes
        self.copies = copies_for(case.kind, self.flops, self.bytes, layer_bytes, seconds, device)
        self.layers: list[list[Any]] = [layer, *([cloned(w) for w in layer] for _ in range(self.copies - 1))]


# The glue touches real rows only. A slot's row is buffer[batch, row], and scales are stored [batch, block, row].


def _store_quantized(values: Tensor, batch: Tensor, row: Tensor, data: Tensor, scales: Tensor) -> None:
    blocks = values.float().unflatten(-1, (-1, 128))
    block_scales = blocks.abs().amax(-1).clamp(min=1e-4) * (1 / 448)
    data[batch, row] = (blocks * (1 / block_scales)[..., None]).to(FP8).flatten(-2).view(torch.uint8)
    scales[batch, :, row] = block_scales


def _dispatch(x: Tensor, ids: Tensor, experts: int, data: Tensor, scales: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives DeepGEMM's counts for a batch of buffers, or its padded ends for one."""
    chosen = (ids == torch.arange(experts, device=x.device)[:, None, None]).any(-1)
    ranks = chosen.cumsum(1, dtype=torch.int32)
    batch, row, layout = ids, ranks[ids, torch.arange(len(x), device=x.device)[:, None]] - 1, ranks[:, -1].clone()
    if len(data) == 1:
        padded = (layout + PADDING - 1) // PADDING * PADDING
        starts = padded.cumsum(0, dtype=torch.int32) - padded
        batch, row, layout = torch.zeros_like(ids), row + starts[ids], starts + layout
    _store_quantized(x[:, None], batch, row, data, scales)
    return batch, row, layout


def _activate(gate_up: Tensor, batch: Tensor, row: Tensor, data: Tensor, scales: Tensor) -> None:
    gate, up = gate_up[batch, row].float().chunk(2, -1)
    _store_quantized(reference.swiglu(gate, up, None), batch, row, data, scales)


def _combine(results: Tensor, batch: Tensor, row: Tensor, weights: Tensor) -> Tensor:
    return (results[batch, row] * weights[..., None]).sum(1).to(results.dtype)


def _compiled(glue: Any) -> Any:
    return torch.compile(glue, dynamic=False, fullgraph=True)


class Pipeline:
    """DeepGEMM's two products, with glue from torch.compile. Like `moe`, it never reads the routing on the host."""

    def __init__(self, work: MixtureWorkload, masked: bool | None = None) -> None:
        self.work, self.peer = work, importlib.import_module("deep_gemm")
        (tokens, top_k), (self.experts, hidden, inner) = work.ids.shape, work.layers[0][1].shape
        self.masked = tokens <= MASKED_TOKENS if masked is None else masked
        self.mean_rows = max(tokens * top_k // self.experts, 1)
        slots = tokens * top_k + min(tokens * top_k, self.experts) * (PADDING - 1)
        batch, rows = (self.experts, round_up(tokens, PADDING)) if self.masked else (1, round_up(slots, PADDING))
        self.inputs, self.activation = (
            (work.x.new_zeros(batch, rows, k, dtype=torch.uint8), work.weights.new_zeros(batch, k // 128, rows))
            for k in (hidden, inner)
        )
        self.gate_up, self.results = (work.x.new_zeros(batch, rows, n) for n in (2 * inner, hidden))
        torch.compiler.reset()
        self.dispatch, self.activate, self.combine = map(_compiled, (_dispatch, _activate, _combine))
        *self.places, self.layout = self.dispatch(work.x, work.ids, self.experts, *self.inputs)

    def _multiply(self, a: tuple[Tensor, Tensor], w: fg.Quantized, out: Tensor, layout: Tensor) -> None:
        data, scales, b = a[0].view(FP8), a[1].mT, (w.data, w.scales)
        if self.masked:
            self.peer.fp8_m_grouped_gemm_nt_masked((data, scales), b, out, layout, self.mean_rows)
        else:
            self.peer.m_grouped_fp8_gemm_nt_contiguous((data[0], scales[0]), b, out[0], layout, use_psum_layout=True)

    def whole(self, i: int) -> Tensor:
        work, (gate_up, down) = self.work, self.work.layers[i % self.work.copies]
        *places, layout = self.dispatch(work.x, work.ids, self.experts, *self.inputs)
        self._multiply(self.inputs, gate_up, self.gate_up, layout)
        self.activate(self.gate_up, *places, *self.activation)
        self._multiply(self.activation, down, self.results, layout)
        return self.combine(self.results, *places, work.weights)

    def products(self, i: int) -> None:
        gate_up, down = self.work.layers[i % self.work.copies]
        self._multiply(self.inputs, gate_up, self.gate_up, self.layout)
        self._multiply(self.activation, down, self.results, self.layout)

    def through_products(self) -> Tensor:
        """The layer, from the calls that `products` times."""
        self.gate_up.fill_(torch.nan)
        self.products(0)
        self.activate(self.gate_up, *self.places, *self.activation)
        self.products(0)
        return self.combine(self.results, *self.places, self.work.weights)


def contenders(work: MixtureWorkload) -> list[Contender]:
    gate_up, down = work.layers[0]
    halves = gate_up[:, : down.shape[2]], gate_up[:, down.shape[2] :]
    expected = reference.moe(reference.quantize(work.x), *halves, down, work.ids, work.weights)

    def contender(name: str, mode: str, call: Call, result: Callable[[], Tensor]) -> Contender:
        return Contender(name, mode, call, lambda: expected.worst_error(result()))

    def ours(mode: str) -> Contender:
        def call(i: int) -> Tensor:
            gate_up, down = work.layers[i % work.copies]
            return fg.moe(work.x, gate_up, down, work.ids, work.weights, out=work.out, overlap=mode == "overlapped")

        def result() -> Tensor:
            work.out.fill_(torch.nan)
            return call(0)

        return contender(OURS, mode, call, result)

    entrants = [ours(mode) for mode in modes(work.x.device)]
    if has_deepgemm(work.x.device):
        peer = Pipeline(work)
        for mode in modes(work.x.device):
            entrants.append(contender("DeepGEMM", mode, in_mode(peer.whole, mode), lambda: peer.whole(0)))
            entrants.append(contender(PARTIAL_PEER, mode, in_mode(peer.products, mode), peer.through_products))
    return entrants
