"""The operations that only DeepGEMM's interface has. Ours and the peer's get the very same calls."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import finegemm as fg
from finegemm import reference
from finegemm.base.formats import E4M3
from finegemm.base.integers import ceil_div
from finegemm.bench.contenders import Check, Contender, check_of_buffer, pitched, through_interfaces
from finegemm.bench.results import DROP_IN, OURS
from finegemm.bench.suites import Case
from finegemm.bench.timing import Call
from finegemm.bench.workloads import copies_for, normal

HEADS, HEAD_SIZE, PAGE_KEYS = 64, 128, 64
HEAD_SPLITS = 128, 64, 128
CHECKED_ROWS = 8  # of the logits, whose reference is dear


class Setup(NamedTuple):
    inputs: list[Tensor]  # those that each call has a copy of
    bind: Callable[[Any], Callable[..., Any]]  # from a module to its call, which takes the inputs
    check: Check
    flops: int
    other_bytes: int


def _logits_check(q: Tensor, weights: Tensor, seen: Callable[[int], tuple[Tensor, Tensor]]) -> Check:
    def check(call: Call) -> float:
        out, worst = call(0), 0.0
        for row in random.Random(0).sample(range(len(q)), min(CHECKED_ROWS, len(q))):
            keys, scales = seen(row)
            expected = reference.logits(q[row, None], keys, scales, weights[row, None])
            worst = max(worst, expected.worst_error(out[row, None, : len(keys)]))
        return worst

    return check


def _logits(case: Case, device: torch.device) -> Setup:
    """Queries and keys. The queries are a sequence's last tokens, and each sees the keys up to its own."""
    rows, count = case.shape
    q, weights = normal((rows, HEADS, HEAD_SIZE), device, 0).to(E4M3), normal((rows, HEADS), device, 1).float()
    quantized = fg.quantize(normal((count, HEAD_SIZE), device, 2))
    keys, scales = quantized.data, quantized.scales[:, 0].contiguous()
    ends = torch.arange(count - rows + 1, count + 1, dtype=torch.int32, device=device)
    starts, pairs = torch.zeros_like(ends), int(ends.sum())

    def bind(module: Any) -> Callable[..., Any]:
        return lambda q, *kv: module.fp8_mqa_logits(q, kv, weights, starts, ends, clean_logits=False)

    check = _logits_check(q, weights, lambda row: (keys[: ends[row]], scales[: ends[row]]))
    return Setup([q, keys, scales], bind, check, 2 * pairs * HEADS * HEAD_SIZE, 4 * pairs)


def _paged_logits(case: Case, device: torch.device) -> Setup:
    """Sequences, tokens of each, and their mean length. The pages are shuffled."""
    (batch, tokens, mean), chance = case.shape, random.Random(0)
    lengths = [round(mean * chance.uniform(0.7, 1.3)) for _ in range(batch)]
    counts = [ceil_div(length, PAGE_KEYS) for length in lengths]
    order = torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    table = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), batch_first=True).to(device)
    quantized = fg.quantize(normal((len(order) * PAGE_KEYS, HEAD_SIZE), device, 2))
    keys, scales = quantized.data.view(-1, PAGE_KEYS, HEAD_SIZE), quantized.scales.reshape(-1, PAGE_KEYS)
    cache = torch.cat([x.view(torch.uint8).flatten(1) for x in (keys, scales)], 1).unflatten(1, (PAGE_KEYS, 1, -1))
    q = normal((batch, tokens, HEADS, HEAD_SIZE), device, 0).to(E4M3)
    weights, columns = normal((batch * tokens, HEADS), device, 1).float(), max(counts) * PAGE_KEYS
    ends = (torch.tensor(lengths)[:, None] + torch.arange(1 - tokens, 1)).int().to(device)

    def bind(module: Any) -> Callable[..., Any]:
        metadata = module.get_paged_mqa_logits_metadata(ends, PAGE_KEYS, module.get_num_sms())
        return lambda q, cache: module.fp8_paged_mqa_logits(q, cache, weights, ends, table, metadata, columns, False)

    def seen(row: int) -> tuple[Tensor, Tensor]:
        pages, end = table[row // tokens], ends.view(-1)[row]
        return keys.view(torch.uint8)[pages].view(E4M3).flatten(0, 1)[:end], scales[pages].flatten()[:end]

    pairs = int(ends.sum())
    check = _logits_check(q.flatten(0, 1), weights, seen)
    return Setup([q, cache], bind, check, 2 * pairs * HEADS * HEAD_SIZE, 4 * pairs)


def _for_each_head(case: Case, device: torch.device) -> Setup:
    """b, h, r and d."""
    (precision, expression), (tokens, heads, r, d) = case.kind.split(), case.shape
    k, n = (r, d) if expression == "bhr,hdr->bhd" else (d, r)
    x, w = normal((tokens, heads, k), device, 0), normal((heads, d, r), device, 1)
    out, flops = x.new_empty(tokens, heads, n), 2 * tokens * heads * r * d
    left: Any = x.transpose(0, 1)
    right: Any = w.mT if expression == "bhr,hdr->bhd" else w
    inputs = [x, w]
    if precision == "fp8":
        data, right = fg.quantize(x).data, fg.quantize(w, (128, 128)).mT
        scales = pitched(fg.quantize(x).scales.transpose(0, 1), column_major=True)
        left = fg.Quantized(data.transpose(0, 1), scales, (1, 128))
        inputs, x_scales, w_scales = [data, right.mT.data], scales.transpose(0, 1), right.mT.scales

    def bind(module: Any) -> Callable[..., Any]:
        if precision == "fp8":
            return lambda x, w: module.fp8_einsum(expression, (x, x_scales), (w, w_scales), out)
        return lambda x, w: module.einsum(expression, x, w, out)

    expected = reference.matmul(left, right)
    check = check_of_buffer(out, lambda: expected.worst_error(out.transpose(0, 1)))
    return Setup(inputs, bind, check, flops, out.nbytes)


def _batch_sum(case: Case, device: torch.device) -> Setup:
    """b, m, n and k. It adds to an FP32 result."""
    batch, m, n, k = case.shape
    a, b, out = normal((batch, m, k), device, 0), normal((batch, n, k), device, 1), torch.zeros(m, n, device=device)
    expected = reference.batch_sum(a, b, out.new_ones(()))

    def bind(module: Any) -> Callable[..., Any]:
        return lambda a, b: module.einsum("bmk,bnk->mn", a, b, out, c=out)

    check = check_of_buffer(out, lambda: expected.worst_error(out), accumulates=True)
    return Setup([a, b], bind, check, 2 * batch * m * n * k, out.nbytes)


def _skip_head_mid(case: Case, device: torch.device) -> Setup:
    """M, N and K."""
    (m, n, k), (first, _, last) = case.shape, HEAD_SPLITS
    x, w = fg.quantize(normal((m, k), device, 0)), fg.quantize(normal((n, k), device, 1), (128, 128))
    out = torch.empty(m, n // (first + last) * sum(HEAD_SPLITS), dtype=torch.bfloat16, device=device)
    a, w_scales, expected = (x.data, pitched(x.scales, column_major=True)), w.scales, reference.matmul(x, w.mT)

    def bind(module: Any) -> Callable[..., Any]:
        return lambda w: module.fp8_gemm_nt_skip_head_mid(a, (w, w_scales), out, HEAD_SPLITS)

    check = check_of_buffer(out, lambda: expected.worst_error(reference.without_middles(out, HEAD_SPLITS)))
    return Setup([w.data], bind, check, 2 * m * n * k, m * k + 2 * m * n)


def _prenorm(case: Case, device: torch.device) -> Setup:
    """M, N, K and the splits. One split is passed as None."""
    m, n, k, splits = case.shape
    a, b = normal((m, k), device, 0), torch.randn(n, k, generator=torch.Generator().manual_seed(1)).to(device)
    memory = torch.empty(splits * m * (n + 1), device=device)
    out, squares = memory[: splits * m * n].view(splits, m, n), memory[splits * m * n :].view(splits, m)
    results, expected = (out, squares, splits) if splits > 1 else (out[0], squares[0]), reference.prenorm(a, b)

    def worst() -> float:
        return max(own.worst_error(result.sum(0)) for own, result in zip(expected, (out, squares), strict=True))

    def bind(module: Any) -> Callable[..., Any]:
        return lambda a, b: module.tf32_hc_prenorm_gemm(a, b, *results)

    return Setup([a, b], bind, check_of_buffer(memory, worst), 2 * m * n * k, memory.nbytes)


KINDS = {
    "logits": _logits,
    "paged logits": _paged_logits,
    **dict.fromkeys(("bf16 bhr,hdr->bhd", "bf16 bhd,hdr->bhr", "fp8 bhr,hdr->bhd"), _for_each_head),
    "bf16 bmk,bnk->mn": _batch_sum,
    "skip_head_mid": _skip_head_mid,
    "prenorm": _prenorm,
}


class Workload:
    def __init__(self, case: Case, device: torch.device, seconds: float) -> None:
        self.setup = setup = KINDS[case.kind](case, device)
        size = sum(x.nbytes for x in setup.inputs)
        self.device, self.flops, self.bytes = device, setup.flops, size + setup.other_bytes
        self.copies = copies_for(case.kind, self.flops, self.bytes, size, seconds, device)
        self.inputs = [setup.inputs, *([x.clone() for x in setup.inputs] for _ in range(self.copies - 1))]


def deepgemm(work: Workload, peer: Any) -> tuple[Call, Check]:
    function = work.setup.bind(peer)
    return lambda i: function(*work.inputs[i % work.copies]), work.setup.check


def contenders(work: Workload) -> list[Contender]:
    entrants = through_interfaces(lambda peer: deepgemm(work, peer), work.device)
    return [x._replace(name=OURS) if x.name == DROP_IN else x for x in entrants]
