"""Seeded random calls of every operation, each with its check, for the tests that treat all operations alike.

A case's shapes, strides and options follow from its `form`, a random.Random. Its values follow from torch's generator.
"""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import formats
import torch
from lapack import matrix
from support import (
    BF16,
    FP8,
    FP16,
    FP32,
    FP64,
    KINDS,
    LAYOUTS,
    as_multiplied,
    as_passed,
    blank,
    ends_of,
    grouped_case,
    laid_out,
    layer_case,
    norm_for,
    operand,
    operands,
    padded_groups,
    same_bits,
    zero_rows,
)

import finegemm as fg
from finegemm import reference
from finegemm.base.formats import BLOCKS
from finegemm.base.groups import counted_rows
from finegemm.base.quantized import from_parts
from finegemm.compat import deep_gemm as dg
from finegemm.ops import training


class Case(NamedTuple):
    function: Callable  # takes the values, sets up any `out` itself, and gives a list of tensors
    values: list  # tensors and Quantized
    check: Callable  # takes that list
    waits: bool = False  # it may read values on the host, or run autograd, so no CUDA graph can hold it

    @property
    def tensors(self):
        return [y for x in self.values for y in (x._parts if isinstance(x, fg.Quantized) else (x,))]

    def on(self, *tensors):
        """The call with those tensors in place of its own."""
        parts = iter(tensors)

        def rebuilt(x):
            if not isinstance(x, fg.Quantized):
                return next(parts)
            return from_parts(tuple(next(parts) for _ in x._parts), x._format, x._transposed)

        return self.function(*map(rebuilt, self.values))


def within(*expectations):
    def check(results):
        for expected, result in zip(expectations, results, strict=True):
            assert result.shape == expected.exact.shape
            assert expected.worst_error(result) <= 1

    return check


def _side(form, device, step=1):
    """Often at the edge of a tile. A GPU also gets sides for several tiles and for its widest ones."""
    usual = [1, 8, 16, 33, 64, 128, 136, 256, *[512, 1025, 2048] * (device.type == "cuda")]
    side = form.choice(usual) if form.random() < 0.7 else form.randint(1, usual[-1])
    return -(-side // step) * step


def _layout(form):
    return form.choice(LAYOUTS) if form.random() < 0.25 else "rows"


def _as_quantized(x, other):
    return reference.quantize(x, power_of_two=other.power_of_two) if torch.is_tensor(x) else x


def _matmul(form, device):
    kind, step = form.choice(["fp8", "fp8", *KINDS]), form.choice([1, 16, 16, 128])
    (m, n, k), batch = (_side(form, device, x) for x in (1, step, step)), form.choice([(), (), (), (2,)])
    a, b = operands(kind, m, n, k, device, batch, form.choice([(), batch]))
    source = form.choice(["own", "slice", "float"]) if KINDS[kind][0] == (1, 128) else "own"
    if source == "slice":  # its scales start wherever its first row does
        start = int(torch.randint(8, ()))
        a = fg.quantize(operand((*batch, m + 8, k), BF16, device))[..., start : start + m, :]
    else:
        a = laid_out(operand((*batch, m, k), BF16, device) if source == "float" else a, _layout(form))
    b, dtype = laid_out(b.mT, _layout(form)).mT, form.choice([BF16, BF16, FP16, FP32])
    bias, old = torch.randn(n, device=device).to(dtype), operand((*batch, m, n), dtype, device)
    has_bias, result = form.random() < 0.3, form.choice(["new", "new", "out", "sum"])

    def function(a, b, bias, old, out):
        out = None if result == "new" else out.copy_(old)
        return [fg.matmul(a, b, out=out, out_dtype=dtype, bias=bias if has_bias else None, accumulate=result == "sum")]

    left = _as_quantized(a, b) if source == "float" else a
    expected = reference.matmul(left, b, *[bias] * has_bias, *[old] * (result == "sum"))
    return Case(function, [a, b, bias, old, blank(old.shape, dtype, device, _layout(form))], within(expected))


def _quantize(form, device):
    block, power_of_two, has_out = form.choice(BLOCKS), form.random() < 0.3, form.random() < 0.4
    shape = (*form.choice([(), (2,)]), _side(form, device), _side(form, device))
    x = laid_out(operand(shape, form.choice([BF16, FP16, FP32]), device), _layout(form))
    expected = reference.quantize(x, block, power_of_two)

    def function(x, out):
        result = fg.quantize(x, block, power_of_two=power_of_two, out=out if has_out else None)
        return [result.data, result.scales]

    def check(results):
        assert all(map(same_bits, results, (expected.data, expected.scales)))

    room = operand(shape, block, device)
    return Case(
        function, [x, laid_out(fg.Quantized(room.data, room.scales, block, power_of_two), _layout(form))], check
    )


def _sizes(form, device, count=None):
    """Their total and their largest follow from the form, but not their order."""
    sizes = [
        form.choice([0, 1, 20, 64, 130, *[300] * (device.type == "cuda")]) for _ in range(count or form.randint(1, 5))
    ]
    return [sizes[i] for i in torch.randperm(len(sizes)).tolist()]


def _grouped_mm(form, device):
    shape, kind = form.choice(["rows", "masked"]), form.choice(["fp8", "fp8", "bf16", "fp16"])
    n, k = (_side(form, device, form.choice([1, 16, 16])) for _ in range(2))
    a, b, groups, sides = grouped_case(shape, kind, _sizes(form, device), min(n, 1025), min(k, 1025), device)
    ((name, sizes),), adds, old = groups.items(), form.random() < 0.3, operand(sides, FP32, device)

    def function(a, b, sizes, old):
        return [fg.grouped_mm(a, b, **{name: sizes}, out=old.clone() if adds else None, accumulate=adds)]

    return Case(function, [a, b, sizes, old], within(reference.grouped_mm(a, b, **groups, old=old if adds else None)))


def _ragged_sum(form, device):
    sizes, (m, n), fp8 = _sizes(form, device), (min(_side(form, device, 8), 512) for _ in range(2)), form.random() < 0.6
    x, y, offs = *(operand((sum(sizes) + 3, side), BF16, device) for side in (m, n)), ends_of(sizes, device)

    def function(x, y, offs):
        left, right = (fg.quantize(z, (128, 1), offs=offs) if fp8 else z for z in (x, y))
        return [fg.grouped_mm(left.mT, right, offs=offs, out_dtype=FP32)]

    def expected(start, end):
        left, right = (reference.quantize(z[start:end], (128, 1)) if fp8 else z[start:end] for z in (x, y))
        return reference.matmul(left.mT, right)

    groups = [expected(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
    return Case(function, [x, y, offs], within(reference.Expected(*map(torch.stack, zip(*groups, strict=True)))))


def _moe(form, device):
    kind, limit = form.choice(["fp8", "fp8", "bf16", "fp16"]), form.choice([None, 0.7])
    sides = _side(form, device), form.randint(1, 3), form.randint(1, 4), *form.choices([128, 200, 256], k=2)
    x, (gate, up), down, ids, weights = layer_case(kind, *sides, device)

    def function(x, gate, up, down, ids, weights):
        return [fg.moe(x, (gate, up), down, ids, weights, swiglu_limit=limit)]

    expected = reference.moe(_as_quantized(x, down) if kind == "fp8" else x, gate, up, down, ids, weights, limit)
    return Case(function, [x, gate, up, down, ids, weights], within(expected))


def _weights_matmul(form, device):
    kind, dtype, fp8 = form.choice(list(formats.FORMATS)), form.choice([BF16, BF16, FP16]), form.random() < 0.2
    m, n, k = _side(form, device), _side(form, device, form.choice([1, 16])), _side(form, device, _step(form, kind))
    x, w = operand((m, k), dtype, device), formats.weights(kind, (n, k), device)
    bias, has_bias = operand((n,), dtype, device), form.random() < 0.3

    def function(x, w, bias):
        return [fg.matmul(x, w.mT, bias=bias if has_bias else None, fp8=fp8)]

    expected = reference.matmul(as_multiplied(x, w, fp8), w.mT, *[bias] * has_bias)
    return Case(function, [laid_out(x, _layout(form)), laid_out(w, _layout(form)), bias], within(expected))


def _step(form, kind):
    return max(formats.group_of(kind), form.choice([1, 32, 32, 128]))


def _weights_quantize(form, device):
    kind, dtype, has_out = form.choice(list(formats.FORMATS)), form.choice([BF16, FP16, FP32]), form.random() < 0.4
    name, block, _ = formats.FORMATS[kind]
    x = operand((*form.choice([(), (2,)]), _side(form, device), _side(form, device, _step(form, kind))), dtype, device)
    expected, room = (reference.quantize(y, block, format=name) for y in (x, -2 * x))

    def parts(q):
        return [q._part(i) for i in range(len(q._parts))]  # square blocks are stored as x lies

    def function(x, out):
        return parts(fg.quantize(x, block, format=name, out=out if has_out else None))

    def check(results):
        assert all(itertools.starmap(same_bits, zip(results, parts(expected), strict=True)))

    return Case(function, [laid_out(x, _layout(form)), laid_out(room, _layout(form))], check)


def _weights_grouped_mm(form, device):
    kind, sizes, is_masked = form.choice(list(formats.FORMATS)), _sizes(form, device), form.random() < 0.4
    n, k = (min(_side(form, device, step), 1024) for step in (form.choice([1, 16]), _step(form, kind)))
    x = operand((len(sizes), max(sizes) + 1, k) if is_masked else (sum(sizes) + 3, k), BF16, device)
    name, ends = ("counts", torch.tensor(sizes, device=device)) if is_masked else ("offs", ends_of(sizes, device))
    w = formats.weights(kind, (len(sizes), n, k), device)
    expected = reference.grouped_mm(as_multiplied(x, w), w.mT, **{name: ends})
    return Case(lambda x, w, ends: [fg.grouped_mm(x, w.mT, **{name: ends})], [x, w, ends], within(expected))


def _moe_with_options(form, device):
    kind, limit = form.choice(["fp8", "bf16", *formats.FORMATS]), form.choice([None, 1.5])
    activation, has_biases = form.choice(["swiglu", "swiglu_oai", "geglu"]), form.random() < 0.6
    hidden, inner = form.choices([128, 256] if kind in ("int4", "int4-64-fp16z") else [128, 160, 288], k=2)
    sides = min(_side(form, device), 512), form.randint(1, 3), (count := form.randint(1, 4)), hidden, inner
    x, pair, down, ids, weights = (layer_case if kind in KINDS else formats.experts)(kind, *sides, device)
    biases = [operand((count, columns), BF16, device) / 2 for columns in (inner, inner, hidden) if has_biases]

    def function(x, gate, up, down, ids, weights, *biases):
        options = {"gate_up_bias": biases[:2], "down_bias": biases[2]} if biases else {}
        return [fg.moe(x, (gate, up), down, ids, weights, activation=activation, swiglu_limit=limit, **options)]

    expected = reference.moe(as_multiplied(x, down), *pair, down, ids, weights, limit, activation, biases or [None] * 3)
    return Case(function, [x, *pair, down, ids, weights, *biases], within(expected))


def _fused_ends(form, device):
    kind, is_in_place = form.choice(["fp8", "fp8", "bf16", *formats.MAIN]), form.random() < 0.4
    m, n, k = min(_side(form, device), 128), _side(form, device, form.choice([1, 16])), _side(form, device, 32)
    x, w, (weight, _) = (
        operand((m, k), BF16, device),
        formats.weights_of(kind, (n, k), device),
        norm_for(k, BF16, device),
    )
    residual, eps = operand((m, n), form.choice([BF16, FP32]), device), form.choice([1e-6, 0.5])

    def function(x, w, weight, residual):
        out = residual.clone() if is_in_place else None
        return [fg.matmul(x, w.mT, rms_norm=(weight, eps), residual=out if is_in_place else residual, out=out)]

    expected = reference.matmul(as_multiplied(reference.rms_norm(x, weight, eps), w), w.mT, residual)
    return Case(function, [laid_out(x, _layout(form)), w, weight, laid_out(residual, _layout(form))], within(expected))


def _mlp(form, device):
    kind, activation = form.choice(["fp8", "fp8", "bf16", *formats.MAIN]), form.choice(["swiglu", "geglu"])
    x, pair, down = formats.mlp_case(kind, min(_side(form, device), 512), *form.choices([128, 160, 288], k=2), device)
    weight, eps = norm_for(x.shape[1], BF16, device)

    def function(x, gate, up, down, weight):
        return [fg.mlp(x, (gate, up), down, activation=activation, rms_norm=(weight, eps), residual=x)]

    rows = as_multiplied(reference.rms_norm(x, weight, eps), down)
    expected = reference.mlp(rows, *pair, down, activation=activation, residual=x)
    return Case(function, [laid_out(x, _layout(form)), *pair, down, weight], within(expected))


def _training(form, device):
    (m, n, k), keeps = (min(_side(form, device), 512) for _ in range(3)), form.random() < 0.5
    x, w, dy = (operand(shape, BF16, device) for shape in ((m, k), (n, k), (m, n)))

    @torch.enable_grad()
    def function(x, w, dy):
        x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
        (y,) = training.linears(x, [training.Weights(w, keeps)], [None], BF16)
        return [y.detach(), *torch.autograd.grad(y, (x, w), dy)]

    weights, columns = reference.quantize(w, (128, 128)), [reference.quantize(z, (128, 1)) for z in (dy, x)]
    products = (reference.quantize(x), weights.mT), (reference.quantize(dy), weights), (columns[0].mT, columns[1])
    return Case(function, [x, w, dy], within(*itertools.starmap(reference.matmul, products)), waits=True)


def _trainable_experts(form, device):
    sizes, (hidden, inner) = _sizes(form, device), form.choices([128, 256], k=2)
    x, (gate, up), down, *_ = layer_case("bf16", sum(sizes), 1, len(sizes), hidden, inner, device)
    ids = torch.tensor([[g] for g, size in enumerate(sizes) for _ in range(size)], device=device).view(-1, 1)

    def function(x, gate_up, down, offs):
        return [training.mlp(x, [training.Weights(gate_up), training.Weights(down)], BF16, offs=offs)]

    weights = (reference.quantize(w, (128, 128)) for w in (gate, up, down))
    expected = reference.moe(reference.quantize(x), *weights, ids, torch.ones_like(ids))
    return Case(function, [x, torch.cat([gate, up], 1), down, ends_of(sizes, device)], within(expected))


def _high_precision(form, device):
    dtype, (m, n, k) = form.choice([FP32, FP64]), (min(_side(form, device), 136) for _ in range(3))
    # Integers, so that the product in FP64 is exact, and emulation must round it once.
    a, b = (torch.randint(-4000, 4000, shape, device=device).to(dtype) for shape in ((m, k), (k, n)))
    exact = a.double() @ b.double()

    def check(results):
        assert same_bits(results[0] + 0, exact.to(dtype) + 0)

    values = [laid_out(x, _layout(form)) for x in (a, b)]
    return Case(lambda a, b: [fg.matmul(a, b, emulate="always", batch_invariant=False)], values, check, waits=True)


def _linalg(form, device):
    name, dtype, side = form.choice(["solve", "lu", "cholesky", "qr"]), form.choice([FP32, FP64]), form.randint(1, 90)
    a, truth = matrix("cond 2", side, side, dtype, device, True), matrix("random", side, 2, FP64, device)
    b, where = (a.double() @ truth).to(dtype), form.choice([{"emulate": "always"}, {"devices": [device] * 2}])

    def function(a, b):
        if name == "lu":
            return [fg.linalg.lu_solve(*fg.linalg.lu_factor(a, **where), b, **where)]
        if name == "cholesky":
            return [fg.linalg.cholesky_solve(b, fg.linalg.cholesky(a, **where), **where)]
        if name == "solve":
            return [fg.linalg.solve(a, b, **where)]
        packed, tau = fg.linalg.geqrf(a, **where)
        return [fg.linalg.solve_triangular(packed, fg.linalg.ormqr(packed, tau, b, True, True, **where), upper=True)]

    expected = reference.Expected(truth, 30 * torch.finfo(dtype).eps * truth.abs().max())
    return Case(function, [laid_out(a, _layout(form)), b], within(expected), waits=True)


def _filled(d):
    return d.fill_(torch.nan)


def _drop_in_dense(form, device):
    family, layout = form.choice(["fp8", "fp8", "bf16", "cublaslt"]), form.choice(["nt", "nt", "nn", "tn", "tt"])
    m, n, k = (_side(form, device, step) for step in (1, 8, 16))
    a, b = operands("bf16" if family == "bf16" else "fp8", m, n, k, device)
    if family == "cublaslt":  # FP8 with no scales
        a, b = (fg.Quantized(x.data, torch.ones_like(x.scales), x.block) for x in (a, b))

    def function(a, b, d):
        pair = as_passed(*((a.data, b.data) if family == "cublaslt" else (a, b)), layout)
        getattr(dg, f"{family}_gemm_{layout}")(*pair, _filled(d))
        return [d]

    return Case(function, [a, b, blank((m, n), BF16, device, _layout(form))], within(reference.matmul(a, b)))


def _drop_in_contiguous(form, device):
    kind, sizes, psum = form.choice(["fp8", "bf16"]), [*_sizes(form, device), 5], form.random() < 0.5
    labels, ends = padded_groups(sizes, 128)
    labels, (n, k) = torch.tensor(labels, device=device).int(), (min(_side(form, device, 64), 512) for _ in range(2))
    a, b = operands(kind, len(labels), n, k, device, (), (len(sizes),))
    zero_rows(a, labels < 0)

    def function(a, b, d, groups):
        gemm = getattr(dg, f"m_grouped_{kind}_gemm_nt_contiguous")
        gemm(*as_passed(a, b), _filled(d), groups, use_psum_layout=psum)
        return [d]

    expected = reference.grouped_mm(a, b, ends_of([dg.align(size, 128) for size in sizes], device))
    groups = labels.new_tensor(ends) if psum else labels
    return Case(function, [a, b, blank((len(labels), n), BF16, device), groups], within(expected))


def _drop_in_masked(form, device):
    kind, (n, k) = form.choice(["fp8", "bf16"]), (min(_side(form, device, 64), 512) for _ in range(2))
    a, b, groups, sides = grouped_case("masked", kind, _sizes(form, device), n, k, device)

    def function(a, b, d, counts):
        getattr(dg, f"m_grouped_{kind}_gemm_nt_masked")(*as_passed(a, b), _filled(d), counts, 64)
        return [torch.where(counted_rows(counts, sides[1]), d, 1 - d.isnan().to(d.dtype))]

    values = [a, b, blank(sides, BF16, device), groups["counts"]]
    return Case(function, values, within(reference.grouped_mm(a, b, **groups)))


def _drop_in_k_grouped(form, device):
    sizes, (m, n) = [128, *(dg.align(x, 128) for x in _sizes(form, device))], form.choices([64, 136, 256], k=2)
    pairs = [operands("wgrad", m, n, size, device) for size in sizes]

    def flat(parts):
        return torch.cat([x.data.view(torch.uint8).flatten() for x in parts]).view(FP8), torch.cat(
            [x.scales for x in parts], 1
        )

    def function(a, a_scales, b, b_scales, d, on_device):
        dg.k_grouped_fp8_gemm_nt_contiguous((a, a_scales), (b, b_scales), _filled(d), sizes, on_device)
        return [d]

    values = *flat([a for a, _ in pairs]), *flat([b.mT for _, b in pairs]), blank((len(sizes), m, n), FP32, device)
    expected = reference.Expected(*map(torch.stack, zip(*itertools.starmap(reference.matmul, pairs), strict=True)))
    return Case(function, [*values, torch.tensor(sizes, device=device).int()], within(expected))


def _drop_in_einsum(form, device):
    batch, m, n, k = form.choice([1, 4, 33]), *form.choices([64, 72, 128], k=3)
    if form.random() < 0.5:
        a, b, d = operand((batch, m, k), BF16, device), operand((batch, n, k), BF16, device), (m, n)
        expression, expected = "bmk,bnk->mn", reference.batch_sum(a, b)
    else:
        a, b, d = operand((batch, 3, k), BF16, device), operand((3, n, k), BF16, device), (batch, 3, n)
        by_head = reference.matmul(a.transpose(0, 1), b.mT)
        expression, expected = "bhr,hdr->bhd", reference.Expected(*(x.transpose(0, 1) for x in by_head))

    def function(a, b, d):
        dg.einsum(expression, a, b, _filled(d))
        return [d]

    return Case(function, [a, b, blank(d, form.choice([BF16, FP32]), device)], within(expected))


def _drop_in_gaps(form, device):
    parts, m, heads = form.choice([(128, 64, 128), (24, 8, 40)]), _side(form, device), form.randint(1, 3)
    a, b = operands("fp8", m, heads * (parts[0] + parts[2]), 256, device)

    def function(a, b, d):
        dg.fp8_gemm_nt_skip_head_mid(*as_passed(a, b), _filled(d), parts)
        return [d]

    def check(results):
        within(reference.matmul(a, b))([reference.without_middles(results[0], parts)])

    return Case(function, [a, b, blank((m, heads * sum(parts)), BF16, device)], check)


def _drop_in_prenorm(form, device):
    (m, k), n, splits = (_side(form, device, step) for step in (1, 64)), form.choice([8, 24]), form.choice([1, 3])
    a, b = operand((m, k), BF16, device), operand((n, k), FP32, device)

    def function(a, b, d, squares):
        dg.tf32_hc_prenorm_gemm(a, b, _filled(d), _filled(squares), splits)
        return [d.sum(0), squares.sum(0)]

    results = blank((splits, m, n), FP32, device, "rows"), blank((splits, m), FP32, device, "rows")
    return Case(function, [a, b, *results], within(*reference.prenorm(a, b)))


def _drop_in_logits(form, device):
    rows, count, heads, paged = form.randint(1, 20), 64 * form.randint(1, 4), form.choice([32, 64]), form.random() < 0.5
    q, keys = operand((rows, heads, 64), FP8, device), operand((count, 64), FP8, device)
    scales, weights = torch.rand(count, device=device), operand((rows, heads), FP32, device)
    ends = torch.randint(1, count + 1, (rows,), device=device, dtype=torch.int32)
    pages = torch.cat([x.view(torch.uint8).view(count // 64, -1) for x in (keys, scales)], 1).view(-1, 64, 1, 68)

    table = torch.arange(count // 64, dtype=torch.int32, device=device).repeat(rows, 1)

    def function(q, keys, scales, weights, ends, table):
        if paged:  # a copy, since pages that are not aligned are refused
            found = dg.fp8_paged_mqa_logits(q[:, None], keys.clone(), weights, ends[:, None], table, None, count, True)
        else:
            found = dg.fp8_mqa_logits(q, (keys, scales), weights, torch.zeros_like(ends), ends)
        return [found.masked_fill(found == -torch.inf, 7)]

    exact, slack = reference.logits(q, keys, scales, weights)
    expected = reference.Expected(exact.where(torch.arange(count, device=device) < ends[:, None], 7), slack)
    return Case(function, [q, pages if paged else keys, scales, weights, ends, table], within(expected))


def _drop_in_cast(form, device):
    x, use_ue8m0 = operand((_side(form, device), _side(form, device)), BF16, device), form.random() < 0.5
    expected = reference.quantize(x, (1, 128), use_ue8m0, 1e-4).dequantize(FP64)

    def function(x):
        return [fg.Quantized(*dg.per_token_cast_to_fp8(x, use_ue8m0), (1, 128)).dequantize()]

    # It divides by 448 where the reference multiplies, which tips a value over to its neighbour now and then.
    return Case(function, [x], within(reference.Expected(expected, expected.abs() / 8 + 2.0**-15 * x.abs().max())))


MAKERS = {
    maker.__name__[1:]: maker
    for maker in (
        *(_matmul, _quantize, _grouped_mm, _ragged_sum, _moe, _training, _trainable_experts, _high_precision, _linalg),
        *(_weights_matmul, _weights_quantize, _weights_grouped_mm, _moe_with_options, _fused_ends, _mlp),
        *(_drop_in_dense, _drop_in_contiguous, _drop_in_masked, _drop_in_k_grouped, _drop_in_einsum),
        *(_drop_in_gaps, _drop_in_prenorm, _drop_in_logits, _drop_in_cast),
    )
}


def case_of(name, form, device):
    return MAKERS[name](random.Random(f"{name} {form}"), device)


def bytes_of(x):
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def moved(x, shift=0):
    """A copy in the same strides, with what lies around it, that starts `shift` elements later in its storage."""
    source = bytes_of(x)
    target = source.new_empty(len(source) + shift * x.itemsize)
    target[shift * x.itemsize :] = source
    return x.new_empty(0).set_(target.untyped_storage(), x.storage_offset() + shift, x.shape, x.stride())
