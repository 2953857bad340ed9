"""Grouped products: their operands, and finegemm and its peers on them."""

import functools
import itertools
import random
from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm import reference
from finegemm.base import torch_private
from finegemm.base.groups import counted_rows, spans
from finegemm.base.integers import ceil_div, round_up
from finegemm.bench.contenders import Check, Contender, check_of_buffer, modes, pitched, through_interfaces
from finegemm.bench.results import OURS
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call
from finegemm.bench.workloads import bytes_of, cloned, copies_for, normal

MASKED_ROOM = 2048
PADDING = 128  # DeepGEMM's groups start at multiples of this


def group_sizes(case: Case) -> list[int]:
    """Within 30% of the mean. Skewed: half are empty, and the i-th largest has 1/i of the largest's rows."""
    (count, mean, *_), chance = case.shape, random.Random(0)
    if case.kind != "skewed":
        return [round(mean * chance.uniform(0.7, 1.3)) for _ in range(count)]
    shares = [1 / rank for rank in range(1, count // 2 + 1)]
    sizes = [round(count * mean * share / sum(shares)) for share in shares] + [0] * (count - len(shares))
    return chance.sample(sizes, count)


class Workload:
    """out = grouped_mm(a, b) for any b of `rights`, which are equal. The kind "k_grouped" adds to `out`."""

    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        count, self.mean, n, k = case.shape
        self.kind, self.sizes, self.accumulates = case.kind, group_sizes(case), case.kind == "k_grouped"
        rows, counts = sum(self.sizes), torch.tensor(self.sizes, device=device, dtype=torch.int32)
        self.groups: dict[str, Any] = {"counts": counts} if self.kind == "masked" else {"offs": counts.cumsum(0).int()}
        self.flops = 2 * rows * n * k
        self.a: Any
        b: Any
        if self.accumulates:
            dy, b = (fg.quantize(normal((rows, side), device, side), (128, 1), **self.groups) for side in (n, k))
            self.a, self.out = dy.mT, torch.zeros(count, n, k, device=device)
            right_bytes = rows * k * 132 // 128
            self.bytes = rows * (n + k) * 132 // 128 + 2 * self.out.nbytes
        else:
            shape = (count, MASKED_ROOM) if self.kind == "masked" else (rows,)
            x, w = normal((*shape, k), device, 0), normal((count, n, k), device, 1)
            self.a, b = (x, w.mT) if "bf16" in self.kind else (fg.quantize(x), fg.quantize(w, (128, 128)).mT)
            self.out = x.new_zeros(*shape, n)
            right_bytes, row_bytes = bytes_of(b), (bytes_of(self.a) + self.out.nbytes) // x[..., 0].numel()
            self.bytes = right_bytes * sum(map(bool, self.sizes)) // count + rows * row_bytes
        self.copies = copies_for(case.kind, self.flops, self.bytes, right_bytes, seconds, device)
        self.rights: list[Any] = [b, *(cloned(b) for _ in range(self.copies - 1))]

    @functools.cached_property
    def expected(self) -> reference.Expected:
        a = self.a[:, : max(self.sizes)] if self.kind == "masked" else self.a
        old = self.out.new_ones(()).expand(self.out.shape) if self.accumulates else None
        return reference.grouped_mm(a, self.rights[0], **self.groups, old=old)

    def check(self, call: Call) -> float:
        """Of a call that writes `out`. Of a masked result, only the real rows count."""
        out, most = self.out.fill_(1.0 if self.accumulates else torch.nan), max(self.sizes)
        call(0)
        if self.kind == "masked":
            out = torch.where(counted_rows(self.groups["counts"], most), out[:, :most], 0)
        return self.expected.worst_error(out)


def _ours(work: Workload, overlap: bool) -> Call:
    options = {**work.groups, "out": work.out, "accumulate": work.accumulates, "overlap": overlap}
    return lambda i: fg.grouped_mm(work.a, work.rights[i % work.copies], **options)


def _padded_layout(sizes: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """For DeepGEMM's contiguous layout: where each real row goes, and each padded row's group or -1."""
    padded = (round_up(size, PADDING) for size in sizes)
    *starts, length = itertools.accumulate(padded, initial=0)
    places = torch.cat([torch.arange(start, start + size) for start, size in zip(starts, sizes, strict=True)])
    groups = torch.full((length,), -1, dtype=torch.int32)
    groups[places] = torch.arange(len(sizes), dtype=torch.int32).repeat_interleave(torch.tensor(sizes))
    return places.to(device), groups.to(device)


def _deepgemm_contiguous(work: Workload, peer: Any) -> tuple[Call, Check]:
    places, groups = _padded_layout(work.sizes, work.out.device)

    def padded(x: Tensor) -> Tensor:
        lines = x.view(torch.uint8) if x.itemsize == 1 else x
        return lines.new_zeros(len(groups), lines.shape[1]).index_copy_(0, places, lines).view(x.dtype)

    out = padded(work.out)
    check = check_of_buffer(out, lambda: work.expected.worst_error(out[places]))
    if "bf16" in work.kind:
        function, a, rights = peer.m_grouped_bf16_gemm_nt_contiguous, padded(work.a), [b.mT for b in work.rights]
        return lambda i: function(a, rights[i % work.copies], out, groups), check
    function, pair = peer.m_grouped_fp8_gemm_nt_contiguous, (padded(work.a.data), pitched(padded(work.a.scales), True))
    rights, options = [(b.mT.data, b.mT.scales) for b in work.rights], {}
    if "psum" in work.kind:
        groups, options = (places[work.groups["offs"] - 1] + 1).int(), {"use_psum_layout": True}
    return lambda i: function(pair, rights[i % work.copies], out, groups, **options), check


def _deepgemm_masked(work: Workload, peer: Any) -> tuple[Call, Check]:
    a, rights = (work.a.data, pitched(work.a.scales, True)), [(b.mT.data, b.mT.scales) for b in work.rights]

    def call(i: int) -> None:
        peer.fp8_m_grouped_gemm_nt_masked(a, rights[i % work.copies], work.out, work.groups["counts"], work.mean)

    return call, work.check


def _deepgemm_k_grouped(work: Workload, peer: Any) -> tuple[Call, Check]:
    groups = spans(work.groups["offs"], sum(work.sizes))
    starts, padded = (groups.starts + groups.shifts).tolist(), [round_up(size, PADDING) for size in work.sizes]

    def flat(x: fg.Quantized) -> tuple[Tensor, Tensor]:
        pieces = list(zip(starts, padded, strict=True))
        data = torch.cat([x.data[:, start : start + size].flatten().view(torch.uint8) for start, size in pieces])
        scales = torch.cat([x.scales[:, start // 128 : ceil_div(start + size, 128)] for start, size in pieces], 1)
        return data.view(x.data.dtype), pitched(scales, column_major=True)

    a, rights = flat(work.a), [flat(b.mT) for b in work.rights]
    on_device = torch.tensor(padded, device=work.out.device, dtype=torch.int32)

    def call(i: int) -> None:
        peer.k_grouped_fp8_gemm_nt_contiguous(a, rights[i % work.copies], work.out, padded, on_device, work.out)

    return call, work.check


def deepgemm(work: Workload, peer: Any) -> tuple[Call, Check]:
    layout = {"masked": _deepgemm_masked, "k_grouped": _deepgemm_k_grouped}.get(work.kind, _deepgemm_contiguous)
    return layout(work, peer)


def contenders(work: Workload) -> list[Contender]:
    def by_torch(i: int) -> Tensor:
        return torch_private.grouped_mm(work.a, work.rights[i % work.copies], offs=work.groups["offs"])

    ours = [Contender(OURS, mode, _ours(work, mode == "overlapped"), work.check) for mode in modes(work.out.device)]
    torchs = Contender("torch._grouped_mm", "plain", by_torch, lambda call: work.expected.worst_error(call(0)))
    peers = through_interfaces(lambda peer: deepgemm(work, peer), work.out.device)
    return ours + peers + [torchs] * ("bf16" in work.kind)
