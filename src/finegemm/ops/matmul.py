"""`matmul`."""

from array import array
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finegemm.base import monitoring, tracing
from finegemm.base.integers import round_up
from finegemm.base.layout import ALIGNMENT, contiguous_strides
from finegemm.base.options import Settings
from finegemm.base.quantized import Quantized
from finegemm.jit.driver import address
from finegemm.ops import library, product, saved, wide
from finegemm.ops.aliasing import guarded
from finegemm.ops.calls import Run, launch_of, stored
from finegemm.ops.checks import HALVES, Result, check_matmul, check_traceable, needs_gradient
from finegemm.ops.dispatch import Operation, Route
from finegemm.ops.product import Fill
from finegemm.ops.quantize import quantize, quantizer

Operand = Tensor | Quantized

# A float left operand is quantised this many values at a time, which bounds the workspace.
QUANTIZED_AT_ONCE = 56 << 20


def matmul(
    a: Operand,
    b: Operand,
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
        a: [..., M, K], float or Quantized in blocks of (1, 128) or (128, 128).
        b: [..., K, N], float or Quantized in blocks of (128, 128) or (128, 1). If just one operand is
            Quantized, the other is quantised on the way.
        out: where to write the result, in any strides.
        out_dtype: BF16, FP16 or FP32. The default is BF16 for FP8 products, else the operands' dtype.
        bias: [N].
        accumulate: add to `out`.
        fp8: quantise two float operands, for this product and for both gradients.
        **settings: as in `finegemm.settings`, for this call.
    """
    return _operation((a, b, out, bias), (out_dtype, accumulate, fp8), settings)


def _check(a: Operand, b: Operand, out: Tensor | None, bias: Tensor | None, out_dtype: Any, *switches: bool) -> Result:
    return check_matmul(a, b, out, out_dtype, bias, *switches)


def _is_wide(a: Operand, result: Result) -> bool:
    return not result.fp8 and isinstance(a, Tensor) and a.dtype not in HALVES


def _find_route(
    result: Result,
    settings: Settings,
    a: Operand,
    b: Operand,
    out: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    accumulate: bool,
    fp8: bool,
) -> Route:
    shape = result.shape
    allocate = partial(torch.empty_strided, shape, contiguous_strides(shape), dtype=result.dtype, device=a.device)

    def differentiable(a: Operand, b: Operand, _: None, bias: Tensor | None) -> Tensor:
        return _Differentiable.apply(a, b, bias, result, settings._asdict())

    def into_result(a: Operand, b: Operand, out: Tensor | None, bias: Tensor | None) -> Tensor:
        out = allocate() if out is None else out
        fill(a, b, out, bias)
        return out

    fill: Fill
    route: Route = differentiable if needs_gradient(a, b, bias) else into_result
    if _is_wide(a, result):
        assert isinstance(a, Tensor) and isinstance(b, Tensor)
        fill = partial(wide.fill, accumulate=accumulate, settings=settings)
        route = wide.route(a, b, shape, accumulate, settings, emulated=route)
    elif route is into_result:
        fill = _find_fill(a, b, allocate() if out is None else out, bias, accumulate, result.fp8, settings)
    if out is None:
        return route

    into_out = guarded(lambda out, a, b, bias: route(a, b, out, bias), out, a=a, b=b, bias=bias)
    return lambda a, b, out, bias: into_out(out, a, b, bias)


def _find_fill(
    a: Operand, b: Operand, out: Tensor, bias: Tensor | None, accumulate: bool, fp8: bool, settings: Settings
) -> Fill:
    """Either hands the product to a back end, or takes one step towards that."""
    given = settings._asdict()

    def again(a: Operand, b: Operand, out: Tensor, bias: Tensor | None) -> None:
        matmul(a, b, out=out, bias=bias, accumulate=accumulate, fp8=fp8, **given)

    def without_sum(a: Operand, b: Operand, out: Tensor, bias: Tensor | None) -> None:
        added = 0 if bias is None else bias.float()
        out.copy_(added + (out.float() if accumulate else torch.zeros_like(out, dtype=torch.float32)))

    def each_in_first_axis(a: Operand, b: Operand, out: Tensor, bias: Tensor | None) -> None:
        for i in range(len(out)):
            left, right = (x if x.ndim < out.ndim else x[i if x.shape[0] > 1 else 0] for x in (a, b))
            again(left, right, out[i], bias)

    def in_runs_of_rows(a: Tensor, b: Quantized, out: Tensor, bias: Tensor | None) -> None:
        step = QUANTIZED_AT_ONCE // (a.numel() // a.shape[-2]) // 256 * 256
        for rows, results in zip(a.split(step, -2), out.split(step, -2), strict=True):
            again(rows, b, results, bias)

    if out.numel() == 0:
        return lambda *_: None
    if b.ndim == 1:
        return lambda a, b, out, bias: again(a, b[:, None], out[..., None], bias)
    if a.ndim == 1:
        return lambda a, b, out, bias: again(a[None], b, out[..., None, :], bias)
    if a.shape[-1] == 0:
        return without_sum
    if fp8 and isinstance(b, Tensor):
        power_of_two = isinstance(a, Quantized) and a.power_of_two
        quantize_b, blank = quantizer(b, (128, 128), power_of_two, settings, row_major=False)
        rest = _find_fill(a, blank, out, bias, accumulate, fp8, settings)
        return lambda a, b, out, bias: rest(a, quantize_b(b), out, bias)
    if isinstance(a, Tensor) and isinstance(b, Quantized):
        if 256 * a.numel() // a.shape[-2] <= QUANTIZED_AT_ONCE < a.numel():
            return in_runs_of_rows
        quantize_a, blank = quantizer(a, (1, 128), b.power_of_two, settings)
        if a.is_cpu and (job := product.describe(blank, b, out, bias, accumulate)):
            return _quantizing_on_host(quantize_a, blank, product.run_of(job, settings))
        rest = _find_fill(blank, b, out, bias, accumulate, fp8, settings)
        return lambda a, b, out, bias: rest(quantize_a(a), b, out, bias)
    job = product.describe(a, b, out, bias, accumulate)
    return product.on_backend(job, settings) if job else each_in_first_axis


def _quantizing_on_host(quantize_a: Callable[..., Quantized], blank: Quantized, multiply: Run) -> Fill:
    """On a CPU the host's time adds to the kernels'. Two tensors take as long to make as a small product to run."""

    def by_tensors(a: Tensor, b: Quantized, out: Tensor, bias: Tensor | None) -> None:
        multiply(*stored(quantize_a(a)), b._data, b._scales, out, bias)

    first, second, active = launch_of(quantize_a), launch_of(multiply), monitoring.active
    if first is None or second is None:
        return by_tensors
    data_bytes, scale_bytes = (round_up(x.untyped_storage().nbytes(), ALIGNMENT) for x in (blank._data, blank._scales))
    zero = array("b", [0])

    def by_addresses(a: Tensor, b: Quantized, out: Tensor, bias: Tensor | None) -> None:
        if active:
            return by_tensors(a, b, out, bias)
        room = zero * (ALIGNMENT + data_bytes + scale_bytes)
        data = room.buffer_info()[0] + ALIGNMENT & -ALIGNMENT
        first(a.data_ptr(), data, data + data_bytes, 0)
        second(data, data + data_bytes, b._data.data_ptr(), b._scales.data_ptr(), out.data_ptr(), address(bias))

    return by_addresses


class _Differentiable(torch.autograd.Function):
    """Gradients for the float arguments, in the precision and with the settings of the product."""

    @staticmethod
    def forward(
        ctx: Any, a: Operand, b: Operand, bias: Tensor | None, result: Result, settings: dict[str, Any]
    ) -> Tensor:
        saved.save(ctx, a, b)
        ctx.fp8, ctx.settings = result.fp8, settings
        return matmul(a, b, out_dtype=result.dtype, bias=bias, fp8=result.fp8, **settings)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b = saved.floats(ctx)
        a_shape, b_shape, settings = a.shape, b.shape, ctx.settings
        if b.ndim == 1:
            b, gradient = b[:, None], gradient[..., None]
        if a.ndim == 1:
            a, gradient = a[None], gradient[..., None, :]
        if b.ndim == 2:
            a, gradient = a.flatten(0, -2), gradient.flatten(0, -2)

        summed = torch.promote_types(gradient.dtype, torch.float32)

        def product_for(target: Tensor, left: Operand, right: Operand) -> Tensor:
            # A broadcast operand's gradient is a sum over the batch, which must not be rounded on the way.
            dtype = target.dtype if target.dtype in HALVES and target.shape[:-2] == gradient.shape[:-2] else summed
            return matmul(left, right, out_dtype=dtype, fp8=ctx.fp8, **settings).sum_to_size(target.shape)

        for_a = for_b = for_bias = None
        operand = gradient if ctx.fp8 else gradient.to(a.dtype).resolve_neg()
        if ctx.needs_input_grad[0]:
            for_a = product_for(a, operand, b.mH).reshape(a_shape)
        if ctx.needs_input_grad[1]:
            for_b = product_for(b, a.mH, quantize(operand, (128, 1), **settings) if ctx.fp8 else operand).reshape(
                b_shape
            )
        if ctx.needs_input_grad[2]:
            for_bias = gradient.flatten(0, -2).sum(0, dtype=summed)
        return for_a, for_b, for_bias, None, None


def _traced(
    result: Result,
    settings: dict[str, Any],
    a: Any,
    b: Any,
    out: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    accumulate: bool,
    fp8: bool,
) -> Tensor:
    if _is_wide(a, result) and not torch.compiler.is_dynamo_compiling():  # torch's own product serves them all
        if not tracing.is_traced():
            return _operation.eagerly((a, b, out, bias), (out_dtype, accumulate, fp8), settings)
        if tracing.is_transformed() or tracing.may_have_tangents():
            return wide.torch_matmul(a, b, out, bias, accumulate)
    check_traceable(a=a, b=b, out=out, bias=bias)
    if needs_gradient(a, b, bias):
        return _Differentiable.apply(a, b, bias, result, settings)
    operands = *library.flattened(a), *library.flattened(b)
    return library.product("matmul", out, result, settings, *operands, bias, accumulate, result.fp8)


_operation = Operation(("a", "b", "out", "bias"), _check, _find_route, _traced)


@library.define_product("matmul", f"{library.operands('a', 'b')}, Tensor? bias, bool accumulate, bool fp8")
def _matmul_into(out: Tensor, *arguments: Any, **settings: Any) -> Tensor:
    (a, b), (bias, accumulate, fp8) = library.unflattened(arguments, 2)
    return _operation.eagerly((a, b, out, bias), (None, accumulate, fp8), settings)
