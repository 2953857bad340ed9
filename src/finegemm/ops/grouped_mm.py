"""`grouped_mm`."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm import backends
from finegemm.backends.interface import GroupedProduct, Product
from finegemm.base.groups import counted_rows, spans
from finegemm.base.layout import layout_of, plain_layout
from finegemm.base.monitoring import Work
from finegemm.base.options import Settings
from finegemm.base.quantized import Quantized
from finegemm.base.quantized_groups import Offsets, QuantizedGroups, with_offsets
from finegemm.ops import library, saved
from finegemm.ops.aliasing import guarded
from finegemm.ops.calls import Run, dtype_name, groups_of, monitored, stored
from finegemm.ops.checks import HALVES, Result, check_traceable, needs_gradient
from finegemm.ops.dispatch import Operation, Route
from finegemm.ops.grouped_checks import check_grouped_mm
from finegemm.ops.matmul import matmul
from finegemm.ops.product import matrices_of
from finegemm.ops.quantize import quantize, quantizer

Operand = Tensor | Quantized
Fill = Callable[..., object]  # takes out, a, b, bias, and offs or counts


def grouped_mm(
    a: Operand,
    b: Operand,
    *,
    offs: Tensor | None = None,
    counts: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
    fp8: bool = False,
    **settings: Any,
) -> Tensor:
    """One product for each of G groups, whose sizes stay on the device.

    [M, K] by [G, K, N] with offs gives [M, N]: group g owns the rows from offs[g - 1] to offs[g].
    [G, M, K] by [G, K, N] with counts gives [G, M, N]: group g has its first counts[g] rows.
    [M, T] by [T, N] with offs gives [G, M, N]: the groups split the summed axis, as in a weight gradient.

    Rows in no group are zero in a new result, and untouched in `out`.

    Args:
        a, b: BF16, FP16 or Quantized, as for `matmul`. For the last form, a Quantized comes from
            quantize(x, block=(128, 1), offs=offs).
        offs: the groups' cumulative ends, int32 or int64.
        counts: the groups' rows, int32 or int64.
        bias: [N] or [G, N].
        out, out_dtype, accumulate, fp8, **settings: as for `matmul`.
    """
    return _operation((a, b, offs, counts, out, bias), (out_dtype, accumulate, fp8, out is None), settings)


class _Options(NamedTuple):
    accumulate: bool
    fp8: bool
    clears_tail: bool


def _check(*arguments: Any) -> Result:
    a, b, offs, counts, out, bias, out_dtype, accumulate, fp8, _ = arguments
    return check_grouped_mm(a, b, offs, counts, out, out_dtype, bias, accumulate, fp8)


def _find_route(result: Result, settings: Settings, *arguments: Any) -> Route:
    a, b, offs, counts, out, bias, _, accumulate, _, clears_tail = arguments
    sizes, how = counts if offs is None else offs, _Options(accumulate, result.fp8, clears_tail)

    def differentiable(_: None, a: Operand, b: Operand, bias: Tensor | None, sizes: Tensor) -> Tensor:
        return _Differentiable.apply(a, b, bias, sizes, result, settings._asdict())

    def into_new(_: None, *others: Any) -> Tensor:
        fill(out := allocate(), *others)
        return out

    route: Route = differentiable
    if not needs_gradient(a, b, bias):
        # After counts, the rows to clear are many, and a fill does that best.
        allocate = partial(
            torch.zeros if a.ndim == 3 else torch.empty, result.shape, dtype=result.dtype, device=a.device
        )
        fill = _find_fill(allocate() if out is None else out, a, b, bias, sizes, how, settings)
        route = into_new if out is None else guarded(fill, out, a=a, b=b, bias=bias, **_named(a, sizes))
    return lambda a, b, offs, counts, out, bias: route(out, a, b, bias, counts if offs is None else offs)


def _without_sum(how: _Options, out: Tensor, a: Operand, b: Operand, bias: Tensor | None, sizes: Tensor) -> None:
    if out.ndim == 2:
        owners = spans(sizes, len(out)).group_of_rows()
    else:
        owners = torch.arange(len(sizes), device=out.device)[:, None]
    total = out.float() if how.accumulate else torch.zeros_like(out, dtype=torch.float32)
    if bias is not None and len(sizes):
        total = total + bias.expand(len(sizes), -1)[owners.clamp(max=len(sizes) - 1)]
    owned = counted_rows(sizes, a.shape[1]) if a.ndim == 3 else owners[..., None] < len(sizes)
    out.copy_(torch.where(owned, total.to(out.dtype), 0 if how.clears_tail else out))


def _find_fill(
    out: Tensor, a: Operand, b: Operand, bias: Tensor | None, sizes: Tensor, how: _Options, settings: Settings
) -> Fill:
    """Either hands the product to a back end, or takes one step towards that."""
    cuts_k = b.ndim == 2
    if out.numel() == 0:
        return lambda *_: None
    if a.shape[-1] == 0 or len(sizes) == 0:
        return partial(_without_sum, how)
    if how.fp8 and isinstance(b, Tensor):
        power_of_two = isinstance(a, Quantized) and a.power_of_two
        block = (128, 1) if cuts_k else (128, 128)
        quantize_b, blank = quantizer(b, block, power_of_two, settings, False, sizes if cuts_k else None)
        rest = _find_fill(out, a, blank, bias, sizes, how, settings)
        return lambda out, a, b, bias, sizes: rest(out, a, quantize_b(b, sizes if cuts_k else None), bias, sizes)
    if isinstance(a, Tensor) and isinstance(b, Quantized):
        if cuts_k:
            quantize_a, blank = quantizer(a.mT, (128, 1), b.power_of_two, settings, sizes=sizes)
            rest = _find_fill(out, blank.mT, b, bias, sizes, how, settings)
            return lambda out, a, b, bias, sizes: rest(out, quantize_a(a.mT, sizes).mT, b, bias, sizes)
        masked = a.ndim == 3
        quantize_a, blank = quantizer(a, (1, 128), b.power_of_two, settings, sizes=sizes if masked else None)
        rest = _find_fill(out, blank, b, bias, sizes, how, settings)
        return lambda out, a, b, bias, sizes: rest(out, quantize_a(a, sizes if masked else None), b, bias, sizes)
    return _on_backend(describe(out, a, b, bias, sizes, how.accumulate, how.clears_tail), settings)


def describe(
    out: Tensor, a: Operand, b: Operand, bias: Tensor | None, sizes: Tensor, accumulate: bool, clears_tail: bool
) -> GroupedProduct:
    cuts_k, cumulative = b.ndim == 2, a.ndim == 2
    biases = None if bias is None else layout_of(bias.expand(len(sizes), -1)[:, None])
    product = Product(matrices_of(a), matrices_of(b.mT), plain_layout(out), biases, accumulate, out.device)
    groups = groups_of(sizes, "ends" if cumulative else "counts", a.shape[-1 if cuts_k else -2])
    return GroupedProduct(product, groups, cuts_k, clears_tail and cumulative and not cuts_k)


def _work(job: GroupedProduct, backend: str) -> Work:
    """As if the groups filled all their room: the host does not know better."""
    product, (_, m, n) = job.product, job.product.out.shape
    k, batch = job.groups.length if job.cuts_k else product.a.data.shape[2], product.a.data.shape[0]
    shape, dtype = (job.groups.number, m, n, k), dtype_name(product.a.data.dtype)
    return Work("grouped_mm", shape, dtype, backend, "", 2 * batch * m * n * k, product.bytes)


def run_of(job: GroupedProduct, settings: Settings) -> Run:
    device = job.product.device
    backend = backends.choose(settings.backend, device)
    return monitored(lambda: backend.prepare_grouped_product(job, settings), _work(job, backend.NAME), device)


def _on_backend(job: GroupedProduct, settings: Settings) -> Fill:
    run = run_of(job, settings)

    def fill(out: Tensor, a: Operand, b: Operand, bias: Tensor | None, sizes: Tensor) -> None:
        if isinstance(a, QuantizedGroups) and isinstance(b, QuantizedGroups):  # no signature can tell
            a._offsets.check("a", sizes)
            b._offsets.check("b", sizes)
        run(*stored(a), *stored(b), out, bias, sizes)

    return fill


def _named(a: Operand, sizes: Tensor) -> dict[str, Any]:
    return {"counts" if a.ndim == 3 else "offs": sizes}


class _Differentiable(torch.autograd.Function):
    """Gradients for the float arguments, in the precision and with the settings of the product."""

    @staticmethod
    def forward(
        ctx: Any, a: Operand, b: Operand, bias: Tensor | None, sizes: Tensor, result: Result, settings: dict[str, Any]
    ) -> Tensor:
        saved.save(ctx, a, b, sizes)
        ctx.fp8, ctx.settings, ctx.bias_shape = result.fp8, settings, None if bias is None else bias.shape
        return grouped_mm(a, b, **_named(a, sizes), out_dtype=result.dtype, bias=bias, fp8=result.fp8, **settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, sizes = saved.floats(ctx)

        def product(target: Tensor, left: Tensor, right: Tensor, fp8: bool = ctx.fp8) -> Tensor:
            dtype = target.dtype if target.dtype in HALVES else torch.float32
            return grouped_mm(left, right, **_named(left, sizes), out_dtype=dtype, fp8=fp8, **ctx.settings)

        if a.ndim == 3:  # the uncounted rows may hold anything
            counted = counted_rows(sizes, a.shape[1])
            a, gradient = torch.where(counted, a, 0), torch.where(counted, gradient, 0)
        operand = gradient if ctx.fp8 else gradient.to(a.dtype)
        for_a = for_b = for_bias = None
        if ctx.needs_input_grad[0]:
            for_a = product(a, b, operand.mT).mT if b.ndim == 2 else product(a, operand, b.mT)
        if ctx.needs_input_grad[1] and a.ndim == 3:
            right = quantize(operand, (128, 1), **ctx.settings) if ctx.fp8 else operand
            for_b = matmul(a.mT, right, out_dtype=torch.float32, fp8=ctx.fp8, **ctx.settings)
        elif ctx.needs_input_grad[1]:
            for_b = product(b, a.mT, operand)
        if ctx.needs_input_grad[2]:
            for_bias = _sum_of_rows(gradient, sizes, ctx.settings).sum_to_size(ctx.bias_shape)
        return for_a, for_b, for_bias, None, None, None


def _sum_of_rows(gradient: Tensor, sizes: Tensor, settings: dict[str, Any]) -> Tensor:
    """[G, N], in a fixed order: as a product with ones. FP32 goes as two BF16 terms."""
    if gradient.ndim == 3:
        return gradient.sum(1, dtype=torch.float32)
    if gradient.dtype not in HALVES:
        high = gradient.bfloat16()
        return _sum_of_rows(high, sizes, settings) + _sum_of_rows((gradient - high).bfloat16(), sizes, settings)
    ones = gradient.new_ones(len(gradient), 8).mT  # one would leave its rows unaligned
    return grouped_mm(ones, gradient, offs=sizes, out_dtype=torch.float32, **settings)[:, 0]


def _traced(result: Result, settings: dict[str, Any], *arguments: Any) -> Tensor:
    a, b, offs, counts, out, bias, _, accumulate, _, clears_tail = arguments
    check_traceable(a=a, b=b, offs=offs, counts=counts, out=out, bias=bias)
    sizes = counts if offs is None else offs
    if needs_gradient(a, b, bias):
        return _Differentiable.apply(a, b, bias, sizes, result, settings)
    operands = *library.flattened(a), *library.flattened(b), bias, sizes, a.shape[-1]
    return library.product("grouped_mm", out, result, settings, *operands, accumulate, result.fp8, clears_tail)


_operation = Operation(("a", "b", "offs", "counts", "out", "bias"), _check, _find_route, _traced)


@library.define_product(
    "grouped_mm",
    f"{library.operands('a', 'b')}, Tensor? bias, Tensor sizes, SymInt k, bool accumulate, bool fp8, bool clears_tail",
)
def _grouped_mm_into(out: Tensor, *arguments: Any, **settings: Any) -> Tensor:
    (a, b), (bias, sizes, k, accumulate, fp8, clears_tail) = library.unflattened(arguments, 2)
    if b.ndim == 2:
        a, b = (with_offsets(x, Offsets(sizes, k)) if isinstance(x, Quantized) else x for x in (a, b))
    if a.ndim == 3 and clears_tail:
        out.zero_()
    offs, counts = (None, sizes) if a.ndim == 3 else (sizes, None)
    return _operation.eagerly((a, b, offs, counts, out, bias), (None, accumulate, fp8, clears_tail), settings)
