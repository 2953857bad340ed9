"""A Mixture-of-Experts layer: its operands, `moe`, and the same layer built around DeepGEMM."""

import functools
from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm import reference
from finegemm.base.formats import E4M3
from finegemm.base.integers import round_up
from finegemm.bench.cases.grouped import PADDING
from finegemm.bench.contenders import Check, Contender, in_each_mode, interfaces, modes
from finegemm.bench.results import OURS, PARTIAL_PEER
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call
from finegemm.bench.workloads import bytes_of, cloned, copies_for, normal

Pair = tuple[Tensor, Tensor]

MASKED_TOKENS = 512  # up to here, padding each group to 128 rows would be much of DeepGEMM's traffic


def routing(tokens: int, top_k: int, experts: int, device: torch.device) -> Pair:
    """Ids and weights. Each token has top_k different experts, drawn evenly."""
    scores, ids = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0)).to(device).topk(top_k)
    return ids, scores.softmax(1)


class Workload:
    """A BF16 x through any of `layers`, which are equal."""

    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        tokens, top_k, experts, hidden, inner = case.shape
        self.x = normal((tokens, hidden), device, 0)
        (self.ids, self.weights), self.out = routing(tokens, top_k, experts, device), torch.empty_like(self.x)
        shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
        layer = [fg.quantize(normal(shape, device, shape[1]).div_(shape[2] ** 0.5), (128, 128)) for shape in shapes]
        layer_bytes = sum(map(bytes_of, layer))
        self.flops = 6 * tokens * top_k * hidden * inner
        self.bytes = layer_bytes * len(self.ids.unique()) // experts + 2 * self.x.nbytes
        self.copies = copies_for(case.kind, self.flops, self.bytes, layer_bytes, seconds, device)
        self.layers: list[list[Any]] = [layer, *([cloned(w) for w in layer] for _ in range(self.copies - 1))]

    @functools.cached_property
    def expected(self) -> reference.Expected:
        gate_up, down = self.layers[0]
        halves = gate_up[:, : down.shape[2]], gate_up[:, down.shape[2] :]
        return reference.moe(reference.quantize(self.x), *halves, down, self.ids, self.weights)

    def check(self, call: Call) -> float:
        self.out.fill_(torch.nan)
        return self.expected.worst_error(call(0))


# Each step of the glue has the fastest of the forms that were tried. A slot's row is buffer[batch, row], where the
# contiguous layout has one batch. Scales are stored [batch, scale block, row], and FP8 data moves as 8-byte words.


def _quantized(values: Tensor) -> tuple[Tensor, Tensor]:
    blocks = values.float().unflatten(-1, (-1, 128))
    scales = blocks.abs().amax(-1).clamp(min=1e-4) * (1 / 448)
    return (blocks * (1 / scales)[..., None]).to(E4M3).flatten(-2).view(torch.int64), scales


def _swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.float().chunk(2, -1)
    return reference.swiglu(gate, up, None)


def _ranks(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """Each slot's rank among its expert's, and each expert's count."""
    totals = (ids == torch.arange(experts, device=ids.device)[:, None, None]).any(-1).cumsum(1, dtype=torch.int32)
    return totals[ids, torch.arange(len(ids), device=ids.device)[:, None]] - 1, totals[:, -1].clone()


def _dispatch_masked(x: Tensor, ids: Tensor, experts: int, buffers: Pair) -> tuple[Pair, Pair, Tensor]:
    (row, counts), (data, scales) = _ranks(ids, experts), _quantized(x)
    buffers[0][ids, row], buffers[1][ids, :, row] = data[:, None], scales[:, None]
    return buffers, (ids, row), counts


def _dispatch_contiguous(x: Tensor, ids: Tensor, experts: int, buffers: Pair) -> tuple[Pair, Pair, Tensor]:
    (rank, counts), (data, scales) = _ranks(ids, experts), _quantized(x)
    padded = (counts + PADDING - 1) // PADDING * PADDING
    starts = padded.cumsum(0, dtype=torch.int32) - padded
    row, tokens = rank + starts[ids], ids.new_zeros(buffers[0].shape[1])
    tokens[row] = torch.arange(len(x), device=x.device)[:, None]
    return (data[None, tokens], scales.mT[None, :, tokens].contiguous()), (torch.zeros_like(ids), row), starts + counts


def _activate_masked(gate_up: Tensor, places: Pair, buffers: Pair) -> Pair:
    buffers[0][places], buffers[1][places[0], :, places[1]] = _quantized(_swiglu(gate_up[places]))
    return buffers


def _activate_contiguous(gate_up: Tensor, places: Pair, buffers: Pair) -> Pair:
    data, scales = _quantized(_swiglu(gate_up))
    return data, scales.mT.contiguous()


def _combine(results: Tensor, places: Pair, weights: Tensor) -> Tensor:
    terms = [results[places[0][:, j], places[1][:, j]] * weights[:, j, None] for j in range(weights.shape[1])]
    return sum(terms[1:], terms[0]).to(results.dtype)


class Pipeline:
    """DeepGEMM's two products, with glue from torch.compile. Like `moe`, it never reads the routing on the host."""

    def __init__(self, work: Workload, peer: Any) -> None:
        self.work, self.peer = work, peer
        (tokens, top_k), (self.experts, hidden, inner) = work.ids.shape, work.layers[0][1].shape
        self.masked = tokens <= MASKED_TOKENS
        self.mean_rows = max(tokens * top_k // self.experts, 1)
        slots = tokens * top_k + min(tokens * top_k, self.experts) * (PADDING - 1)
        batch, rows = (self.experts, round_up(tokens, PADDING)) if self.masked else (1, round_up(slots, PADDING))
        self.input_buffers, self.activation_buffers = (
            (work.ids.new_zeros(batch, rows, k // 8), work.weights.new_zeros(batch, k // 128, rows))
            for k in (hidden, inner)
        )
        self.gate_up, self.results = (work.x.new_zeros(batch, rows, n) for n in (2 * inner, hidden))
        torch.compiler.reset()
        glue = (_dispatch_masked, _activate_masked) if self.masked else (_dispatch_contiguous, _activate_contiguous)
        compiled: list[Any] = [torch.compile(step, dynamic=False, fullgraph=True) for step in (*glue, _combine)]
        self.dispatch, self.activate, self.combine = compiled
        self.inputs, self.places, self.layout = self.dispatch(work.x, work.ids, self.experts, self.input_buffers)
        self.activation = self.activation_buffers

    def _multiply(self, a: Pair, w: fg.Quantized, out: Tensor, layout: Tensor) -> None:
        data, scales, b = a[0].view(E4M3), a[1].mT, (w.data, w.scales)
        if self.masked:
            self.peer.fp8_m_grouped_gemm_nt_masked((data, scales), b, out, layout, self.mean_rows)
        else:
            self.peer.m_grouped_fp8_gemm_nt_contiguous((data[0], scales[0]), b, out[0], layout, use_psum_layout=True)

    def whole(self, i: int) -> Tensor:
        work, (gate_up, down) = self.work, self.work.layers[i % self.work.copies]
        inputs, places, layout = self.dispatch(work.x, work.ids, self.experts, self.input_buffers)
        self._multiply(inputs, gate_up, self.gate_up, layout)
        self._multiply(self.activate(self.gate_up, places, self.activation_buffers), down, self.results, layout)
        return self.combine(self.results, places, work.weights)

    def products(self, i: int) -> None:
        gate_up, down = self.work.layers[i % self.work.copies]
        self._multiply(self.inputs, gate_up, self.gate_up, self.layout)
        self._multiply(self.activation, down, self.results, self.layout)

    def check_products(self, products: Call) -> float:
        """Builds the layer from two such calls, which leaves the later ones a real activation to multiply."""
        products(0)
        self.activation = self.activate(self.gate_up, self.places, self.activation_buffers)
        self.results.fill_(torch.nan)
        products(0)
        return self.work.expected.worst_error(self.combine(self.results, self.places, self.work.weights))


def deepgemm(work: Workload, peer: Any) -> tuple[Call, Check]:
    return Pipeline(work, peer).whole, work.check


def contenders(work: Workload) -> list[Contender]:
    def ours(overlap: bool) -> Call:
        layers = [(work.x, gate_up, down, work.ids, work.weights) for gate_up, down in work.layers]
        return lambda i: fg.moe(*layers[i % work.copies], out=work.out, overlap=overlap)

    device = work.x.device
    entrants = [Contender(OURS, mode, ours(mode == "overlapped"), work.check) for mode in modes(device)]
    if peer := interfaces(device).get("DeepGEMM"):
        pipeline = Pipeline(work, peer)
        entrants += in_each_mode("DeepGEMM", pipeline.whole, work.check, device, peer)
        entrants += in_each_mode(PARTIAL_PEER, pipeline.products, pipeline.check_products, device, peer)
    return entrants
