"""`matmul`."""

import math
from typing import Any

import torch
from torch import Tensor

from finegemm.backends.interface import Epilogue, Product, Prologue
from finegemm.base import torch_private, tracing
from finegemm.base.formats import COLUMN_BLOCK, Format
from finegemm.base.layout import Layout, Sizes
from finegemm.base.operand import Operand, as_operand
from finegemm.base.quantized import Quantized
from finegemm.ops import high_precision, product, saved
from finegemm.ops.checks import (
    HALVES,
    LONGEST_AXIS,
    Result,
    check_matmul,
    check_traceable,
    float_type,
    needs_gradient,
    requested_format,
)
from finegemm.ops.dispatch import library
from finegemm.ops.dispatch.aliasing import overwriting
from finegemm.ops.dispatch.operation import Operation
from finegemm.ops.dispatch.plan import Plan
from finegemm.ops.quantize import into_workspace, quantize

# A float left operand is quantised this many values at a time, which bounds the workspace.
QUANTIZED_AT_ONCE = 56 << 20


def matmul(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
    fp8: bool = False,
    **settings: Any,
) -> Tensor:
    """a @ b + bias, summed in FP32 or better and rounded once. Shapes broadcast as in torch.matmul.

    FP32, FP64 and complex products are emulated on integer tensor cores, or torch's own: see the setting `emulate`.

    Args:
        a: [..., M, K], float or Quantized in blocks that run along K.
        b: [..., K, N], likewise. A float operand is quantised on the way if the other is FP8 in blocks of 128, by row
            or by tensor. With any other format it stays as it is.
        out: where to write the result, in any strides.
        out_dtype: BF16, FP16 or FP32. The default is BF16 for FP8 products, else the float operands' dtype.
        bias: [N].
        accumulate: add to `out`.
        fp8: quantise the float operands. If both are, so are those of the gradients.
        **settings: as in `finegemm.settings`, for this call.
    """
    return operation((a, b, out, bias), (out_dtype, accumulate, requested_format(fp8)), settings)


def _is_high_precision(a: Any, b: Any, result: Result) -> bool:
    are_floats = isinstance(a, (Tensor, Layout)) and isinstance(b, (Tensor, Layout))
    return are_floats and result.format is None and a.dtype not in HALVES


def _plan(plan: Plan, result: Result, a: Any, b: Any, out: Layout | None, bias: Layout | None, *choices: Any) -> Any:
    accumulate, settings = choices[1], plan.settings._asdict()

    def differentiable(a: Any, b: Any, _: None, bias: Tensor | None) -> Tensor:
        return _Differentiable.apply(a, b, bias, result, settings)

    with_gradient = differentiable if needs_gradient(a, b, bias) else None
    if out:
        plan.add(overwriting("out", out, {"a": a, "b": b, "bias": bias}))
    if _is_high_precision(a, b, result):
        return high_precision.route(a, b, result.shape, accumulate, plan.settings, with_gradient)
    if with_gradient:
        return with_gradient
    out = out or plan.contiguous(result.shape, result.dtype)
    multiply(plan, as_operand(a), as_operand(b), out, Epilogue(bias and bias.matrices, accumulate), result.format)
    return out


def multiply(plan: Plan, a: Operand, b: Operand, out: Layout, epilogue: Epilogue, format: Format | None) -> None:
    """Of any shapes that `matmul` takes. Float operands are quantised if there is a `format`."""
    if out.is_empty:
        return
    if b.ndim == 1:
        b, out = b.viewed(Layout.unsqueeze, 1), out.unsqueeze(-1)
    if a.ndim == 1:
        a, out = a.viewed(Layout.unsqueeze, 0), out.unsqueeze(-2)
    if a.shape[-1] == 0:
        return plan.call(_without_sum, out, epilogue.bias, out if epilogue.accumulate else None)
    if format and not b.scales:
        b = into_workspace(plan, b.data, format, row_major=False)
    if not format or a.scales:
        return _of_matrices(plan, a, b, out, epilogue, Prologue())

    rows, format = a.shape[-2], format.of_left_operand
    step = QUANTIZED_AT_ONCE // (math.prod(a.shape) // rows) // 256 * 256 or rows
    for start in range(0, rows, step):
        with plan.workspace.borrowed():
            x, part = a.rows(start, start + step), out.narrow(-2, start, start + step)
            if x.data.folded(x.ndim - 1):
                _of_matrices(plan, x, b, part, epilogue, Prologue(format))
            else:  # once it is quantised, its batch can be read as more rows
                _of_matrices(plan, into_workspace(plan, x.data, format), b, part, epilogue, Prologue())


def _without_sum(out: Tensor, bias: Tensor | None, old: Tensor | None) -> None:
    total = torch.zeros_like(out, dtype=torch.float32) if old is None else old.float()
    out.copy_(total if bias is None else total + bias[0, 0].float())


def _folded(x: Operand, batch: Sizes, row_axes: int) -> Operand | None:
    folded = x.viewed(lambda part: part.expand(batch).folded(row_axes))
    return folded if len(folded.parts) == len(x.parts) else None


def _of_matrices(plan: Plan, a: Operand, b: Operand, out: Layout, epilogue: Epilogue, prologue: Prologue) -> None:
    """As one job, if the batch axes can be read as one. Against one matrix, a batch is best read as more rows."""
    batch, weights = out.shape[:-2], b.mT
    can_stack = batch and math.prod(b.shape[:-2]) == 1 and a.format.block[0] == 1 and not a.global_scale
    for row_axes, b_batch in [(out.ndim - 1, (1,) * len(batch))] * bool(can_stack) + [(1, batch)]:
        left, right, result = _folded(a, batch, row_axes), _folded(weights, b_batch, 1), out.folded(row_axes)
        if left and right and result and max(result.shape) <= LONGEST_AXIS:
            return product.submit(plan, Product(left, right, result, epilogue, prologue))
    for i in range(batch[0]):
        left, right = (x if x.ndim < out.ndim else x.viewed(Layout.select, i * (x.shape[0] > 1)) for x in (a, b))
        with plan.workspace.borrowed():
            _of_matrices(plan, left, right, out.select(i), epilogue, prologue)


class _Differentiable(torch.autograd.Function):
    """Gradients for the float arguments, in the precision and with the settings of the product."""

    @staticmethod
    def forward(ctx: Any, a: Any, b: Any, bias: Tensor | None, result: Result, settings: dict[str, Any]) -> Tensor:
        saved.save(ctx, a, b)
        ctx.fp8, ctx.settings = saved.in_fp8(result.format, a, b), settings
        ctx.dtype = torch.float32 if ctx.fp8 else float_type(a, b)
        return operation((a, b, None, bias), (result.dtype, False, result.format), settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b = saved.floats(ctx, ctx.dtype)
        a_shape, b_shape, settings = a.shape, b.shape, ctx.settings
        if b.ndim == 1:
            b, gradient = b[:, None], gradient[..., None]
        if a.ndim == 1:
            a, gradient = a[None], gradient[..., None, :]
        if b.ndim == 2:
            a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)

        summed = torch.promote_types(gradient.dtype, ctx.dtype if ctx.dtype not in HALVES else torch.float32)

        def product_for(target: Tensor, left: Tensor, right: Tensor | Quantized) -> Tensor:
            # A broadcast operand's gradient is a sum over the batch, which must not be rounded on the way.
            dtype = target.dtype if target.dtype in HALVES and target.shape[:-2] == gradient.shape[:-2] else summed
            return matmul(left, right, out_dtype=dtype, fp8=ctx.fp8, **settings).sum_to_size(target.shape)

        for_a = for_b = for_bias = None
        operand = gradient if ctx.fp8 else gradient.to(a.dtype).resolve_neg()
        if ctx.needs_input_grad[0]:
            for_a = product_for(a, operand, b.mH).reshape(a_shape)
        if ctx.needs_input_grad[1]:
            right = quantize(operand, COLUMN_BLOCK, **settings) if ctx.fp8 else operand
            for_b = product_for(b, a.mH, right).reshape(b_shape)
        if ctx.needs_input_grad[2]:
            for_bias = gradient.flatten(0, -2).sum(0, dtype=summed)
        return for_a, for_b, for_bias, None, None


def _traced(result: Result, settings: dict[str, Any], *arguments: Any) -> Tensor:
    a, b, out, bias, _, accumulate, _ = arguments
    if _is_high_precision(a, b, result) and not torch.compiler.is_dynamo_compiling():  # torch's own product serves all
        if not tracing.is_traced():
            return operation.eagerly(arguments[:4], arguments[4:], settings)
        if tracing.is_transformed() or torch_private.may_have_tangents():
            return high_precision.torch_matmul(a, b, out, bias, accumulate)
    check_traceable(a=a, b=b, out=out, bias=bias)
    if needs_gradient(a, b, bias):
        return _Differentiable.apply(a, b, bias, result, settings)
    operands = *library.flattened(a), *library.flattened(b)
    return library.product("matmul", out, result, settings, *operands, bias, accumulate, library.text_of(result.format))


operation = Operation(("a", "b", "out", "bias"), check_matmul, _plan, _traced)


@library.define_product("matmul", f"{library.operands('a', 'b')}, Tensor? bias, bool accumulate, str? format")
def _matmul_into(out: Tensor, *arguments: Any, **settings: Any) -> Tensor:
    (a, b), (bias, accumulate, format) = library.unflattened(arguments, 2)
    return operation.eagerly((a, b, out, bias), (None, accumulate, library.format_in(format)), settings)
