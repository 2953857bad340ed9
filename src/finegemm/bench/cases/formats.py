"""Dense products with weights in the formats beyond block FP8."""

import functools
from typing import Any

import torch
from torch import Tensor

import finegemm as fg
from finegemm import reference
from finegemm.base import torch_private
from finegemm.base.formats import SCALED
from finegemm.base.quantized import from_parts
from finegemm.bench import peers
from finegemm.bench.contenders import Check, Contender, backend_on, in_each_mode, on_demand
from finegemm.bench.peers import humming, marlin
from finegemm.bench.results import OURS
from finegemm.bench.sample import Sample
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call
from finegemm.bench.workloads import bytes_of, copied, copies_for, cpu_copies_for, normal

_FP8_BLOCKS: dict[str, dict[str, Any]] = {
    "fp8-32x32": {"block": (32, 32), "power_of_two": True},
    "fp8-row": {"block": (1, None)},
}
MEMORY_BOUND_ROWS = 256  # up to here, cuBLAS in BF16 is no rival to four bits
FAST_ACCUMULATION_ERROR = 0.05  # relative; the whole sum keeps only 13 bits


def misfit(case: Case) -> str | None:
    """Why the weights of that shape cannot have the kind's format, if they cannot."""
    format = SCALED.get(case.kind.split()[0])
    return format.misfit(case.shape[1:]) if format else None


@functools.lru_cache(1)  # a suite has all M of one weight in a row
def _weights(format: str, n: int, k: int, device: torch.device) -> fg.Quantized:
    return reference.quantize(normal((n, k), device, 1).div_(k**0.5), **_FP8_BLOCKS.get(format, {"format": format}))


class Workload:
    """out = x @ w.mT. The kind names the format of w, and then that of x, which is quantised beforehand."""

    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        (m, n, k), (self.format, activations) = case.shape, case.kind.split()
        self.w, self.float_x = _weights(self.format, n, k, device), normal((m, k), device, 0)
        block = (1, None) if self.format == "fp8-row" else (1, 128)
        self.x: Any = self.float_x if activations == "bf16" else fg.quantize(self.float_x, block)
        self.out = self.float_x.new_empty(m, n)
        self.flops, self.bytes = 2 * m * n * k, bytes_of(self.x) + bytes_of(self.w) + self.out.nbytes
        self.copies = copies_for(case.kind, self.flops, self.bytes, bytes_of(self.w), seconds, device)
        if device.type == "cpu" and seconds:
            self.copies = cpu_copies_for(self.flops, bytes_of(self.w))

    def sample(self, x: Any, w: Any) -> Sample:
        return Sample(len(self.out), lambda rows: reference.matmul(x[rows], w.mT))

    def check(self, sample: Sample) -> Check:
        return lambda call: sample.worst_error(call, self.out)

    def ours(self, x: Any, w: fg.Quantized) -> Call:
        weights = [from_parts(parts, w._format).mT for parts in copied(w._parts, self.copies)]
        return lambda i: fg.matmul(x, weights[i % self.copies], out=self.out)


def _our_block_fp8(work: Workload) -> list[Contender]:
    """As in the kind "fp8", it pays for quantising x only on a CPU."""
    x, w = fg.quantize(work.float_x), fg.quantize(work.w.dequantize(torch.bfloat16), (128, 128))
    call = work.ours(work.float_x if work.out.is_cpu else x, w)
    return in_each_mode(f"{OURS} FP8", call, work.check(work.sample(x, w)), work.out.device)


def _bf16(work: Workload) -> Contender:
    w = work.w.dequantize(torch.bfloat16)
    weights = [copy.mT for (copy,) in copied([w], work.copies)]

    def call(i: int) -> Tensor:
        return torch.mm(work.x, weights[i % work.copies], out=work.out)

    return Contender("cuBLAS BF16" if w.is_cuda else "torch.mm BF16", "plain", call, work.check(work.sample(work.x, w)))


def _scaled_mm(work: Workload) -> Call:
    x_scales, w_scales = (
        y.scales.flatten().float().clone(memory_format=torch.contiguous_format) for y in (work.x, work.w)
    )
    sets = [
        (w.mT, x_scales.view(-1, 1), scales.view(1, -1)) for w, scales in copied([work.w.data, w_scales], work.copies)
    ]
    x = work.x.data
    return lambda i: torch_private.scaled_mm(x, *sets[i % work.copies], out_dtype=work.out.dtype, use_fast_accum=True)


def contenders(work: Workload) -> list[Contender]:
    device, sample, arguments = work.out.device, work.sample(work.x, work.w), (work.x, work.w, work.copies)
    entrants = in_each_mode(OURS, work.ours(work.x, work.w), work.check(sample), device)
    has_four_bits, has_float_x = work.format in humming.WEIGHTS, isinstance(work.x, Tensor)
    if has_four_bits and peers.installed("humming", device):
        entrants.append(on_demand("Humming", lambda: humming.product(*arguments), sample, humming.PRODUCT_ERROR))
    if work.format == "int4" and peers.installed("vllm", device):
        entrants.append(on_demand("Marlin", lambda: marlin.product(*arguments), sample, marlin.PRODUCT_ERROR))
    if work.format == "fp8-row":
        entrants.append(on_demand("torch._scaled_mm", lambda: _scaled_mm(work), sample, FAST_ACCUMULATION_ERROR))
    if has_four_bits and (not has_float_x or backend_on(device) != "hopper"):
        entrants += _our_block_fp8(work)
    if has_float_x and (not has_four_bits or len(work.out) > MEMORY_BOUND_ROWS):
        entrants.append(_bf16(work))
    return entrants
