"""`grouped_mm`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from finegemm.backends.interface import Epilogue, GroupedProduct, Product, Prologue
from finegemm.base.formats import COLUMN_BLOCK
from finegemm.base.groups import counted_rows, spans
from finegemm.base.operand import as_operand
from finegemm.base.quantized import Quantized
from finegemm.base.quantized_groups import Offsets, QuantizedGroups, with_offsets
from finegemm.ops import product, saved
from finegemm.ops.checks import HALVES, Result, check_traceable, float_type, needs_gradient, requested_format
from finegemm.ops.dispatch import library
from finegemm.ops.dispatch.aliasing import overwriting
from finegemm.ops.dispatch.operation import Operation
from finegemm.ops.dispatch.plan import Plan
from finegemm.ops.grouped_checks import check_grouped_mm
from finegemm.ops.matmul import matmul
from finegemm.ops.quantize import groups_of, into_workspace, quantize


def grouped_mm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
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
            quantize with the same offs.
        offs: the groups' cumulative ends, int32 or int64.
        counts: the groups' rows, int32 or int64.
        bias: [N] or [G, N].
        out, out_dtype, accumulate, fp8, **settings: as for `matmul`.
    """
    for name, x in ("a", a), ("b", b):  # no description can tell whose offsets these are
        if isinstance(x, QuantizedGroups) and isinstance(offs, Tensor) and getattr(b, "ndim", 0) == 2:
            x._offsets.check(name, offs)
    choices = out_dtype, accumulate, requested_format(fp8), out is None
    return _operation((a, b, offs, counts, out, bias), choices, settings)


def _plan(plan: Plan, result: Result, *arguments: Any) -> Any:
    a, b, offs, counts, out, bias, _, accumulate, _, clears_tail = arguments
    sizes, format, cuts_k, settings = offs or counts, result.format, b.ndim == 2, plan.settings._asdict()

    def differentiable(a: Any, b: Any, offs: Tensor | None, counts: Tensor | None, _: None, bias: Any) -> Tensor:
        return _Differentiable.apply(a, b, bias, counts if offs is None else offs, result, settings)

    if needs_gradient(a, b, bias):
        return differentiable
    if out:
        plan.add(overwriting("out", out, {"a": a, "b": b, "bias": bias, **_named(a, sizes)}))
    out = out or plan.contiguous(result.shape, result.dtype)
    if out.is_empty:
        return out
    if a.shape[-1] == 0 or sizes.is_empty:
        plan.call(partial(_without_sum, accumulate, clears_tail, bool(counts)), out, bias, sizes)
        return out
    if counts and clears_tail:  # the rows to clear are many, and a fill does that best
        plan.call(Tensor.zero_, out)

    groups = groups_of(sizes, "ends" if offs else "counts", a.shape[-1 if cuts_k else -2])
    a, b = as_operand(a), as_operand(b)
    if format and not b.scales:
        b_format = format.in_blocks(COLUMN_BLOCK) if cuts_k else format
        b = into_workspace(plan, b.data, b_format, groups if cuts_k else None, row_major=False)
    prologue = Prologue(format.of_left_operand if format and not a.scales else None)
    biases = bias and bias.unsqueeze(-2).expand(sizes.shape).matrices
    job = Product(a.matrices, b.mT.matrices, out.matrices, Epilogue(biases, accumulate), prologue)
    product.submit(plan, GroupedProduct(job, groups, cuts_k, clears_tail and out.ndim == 2))
    return out


def _without_sum(accumulate: bool, clears_tail: bool, is_masked: bool, out: Tensor, bias: Any, sizes: Tensor) -> None:
    if out.ndim == 2:
        owners = spans(sizes, len(out)).group_of_rows()
    else:
        owners = torch.arange(len(sizes), device=out.device)[:, None]
    total = out.float() if accumulate else torch.zeros_like(out, dtype=torch.float32)
    if bias is not None and len(sizes):
        total = total + bias.expand(len(sizes), -1)[owners.clamp(max=len(sizes) - 1)]
    owned = counted_rows(sizes, out.shape[1]) if is_masked else owners[..., None] < len(sizes)
    out.copy_(torch.where(owned, total.to(out.dtype), 0 if clears_tail else out))


def _named(a: Any, sizes: Any) -> dict[str, Any]:
    return {"counts" if a.ndim == 3 else "offs": sizes}


class _Differentiable(torch.autograd.Function):
    """Gradients for the float arguments, in the precision and with the settings of the product."""

    @staticmethod
    def forward(
        ctx: Any, a: Any, b: Any, bias: Tensor | None, sizes: Tensor, result: Result, settings: dict[str, Any]
    ) -> Tensor:
        saved.save(ctx, saved.for_gradient_of(b, a), saved.for_gradient_of(a, b), sizes)
        ctx.fp8, ctx.settings, dtype = saved.in_fp8(result.format, a, b), settings, float_type(a, b)
        ctx.dtype = torch.float32 if ctx.fp8 else dtype if dtype in HALVES else torch.bfloat16
        ctx.dtypes, ctx.is_masked = (float_type(a), float_type(b)), a.ndim == 3
        ctx.bias_shape, fp8 = None if bias is None else bias.shape, result.format is not None
        return grouped_mm(a, b, **_named(a, sizes), out_dtype=result.dtype, bias=bias, fp8=fp8, **settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b, sizes = saved.restored(ctx)
        # Activations need new blocks, which restart at each group. Weights stay as they are.
        a = a.dequantize(ctx.dtype) if isinstance(a, Quantized) else a
        b = b.dequantize(ctx.dtype) if isinstance(b, QuantizedGroups) else b

        def product_for(side: int, left: Tensor, right: Tensor | Quantized) -> Tensor:
            dtype = ctx.dtypes[side] if ctx.dtypes[side] in HALVES else torch.float32
            if not ctx.fp8:
                left, right = left.to(ctx.dtype), right.to(ctx.dtype) if isinstance(right, Tensor) else right
            return grouped_mm(left, right, **_named(left, sizes), out_dtype=dtype, fp8=ctx.fp8, **ctx.settings)

        if ctx.is_masked:  # the uncounted rows may hold anything
            counted = counted_rows(sizes, gradient.shape[1])
            a, gradient = None if a is None else torch.where(counted, a, 0), torch.where(counted, gradient, 0)
        operand = gradient if ctx.fp8 else gradient.to(ctx.dtype)
        for_a = for_b = for_bias = None
        if ctx.needs_input_grad[0]:
            for_a = product_for(0, b, operand.mT).mT if b.ndim == 2 else product_for(0, operand, saved.across(b.mT))
        if ctx.needs_input_grad[1] and ctx.is_masked:
            right = quantize(operand, COLUMN_BLOCK, **ctx.settings) if ctx.fp8 else operand
            for_b = matmul(
                a.mT if ctx.fp8 else a.mT.to(ctx.dtype), right, out_dtype=torch.float32, fp8=ctx.fp8, **ctx.settings
            )
        elif ctx.needs_input_grad[1]:
            for_b = product_for(1, a.mT, operand)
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
    return library.product(
        "grouped_mm", out, result, settings, *operands, accumulate, library.text_of(result.format), clears_tail
    )


_operation = Operation(("a", "b", "offs", "counts", "out", "bias"), check_grouped_mm, _plan, _traced)


@library.define_product(
    "grouped_mm",
    f"{library.operands('a', 'b')}, Tensor? bias, Tensor sizes, SymInt k, bool accumulate, "
    "str? format, bool clears_tail",
)
def _grouped_mm_into(out: Tensor, *arguments: Any, **settings: Any) -> Tensor:
    (a, b), (bias, sizes, k, accumulate, format, clears_tail) = library.unflattened(arguments, 2)
    if b.ndim == 2:
        a, b = (with_offsets(x, Offsets(sizes, k)) if isinstance(x, Quantized) else x for x in (a, b.mT))
        b = b.mT
    offs, counts = (None, sizes) if a.ndim == 3 else (sizes, None)
    return _operation.eagerly(
        (a, b, offs, counts, out, bias), (None, accumulate, library.format_in(format), clears_tail), settings
    )
