"""Layers whose three products run in FP8. The backward pass gets FP8 activations only.

Activations and their gradients have blocks of 1x128, and weights of 128x128. For the weights' gradients, those of the
results have blocks of 128x1, and the recipe gives the inputs'.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from finegemm.backends.interface import Activation
from finegemm.base import options
from finegemm.base.formats import COLUMN_BLOCK, ROW_BLOCK, SQUARE_BLOCK, Format, fp8
from finegemm.base.quantized import Quantized, stored, unchecked
from finegemm.ops import saved
from finegemm.ops.cast_transpose import cast_transpose
from finegemm.ops.checks import check_traceable
from finegemm.ops.grouped_mm import grouped_mm
from finegemm.ops.matmul import matmul
from finegemm.ops.quantize import from_columns, laid_out

ROWWISE, COLUMNWISE, SQUARES = map(fp8, (ROW_BLOCK, COLUMN_BLOCK, SQUARE_BLOCK))
# With square blocks on one side, a weight's gradient runs on the forward pass's kernel. They go to the input, so
# that gradients keep their fine scales.
RECIPES = {"deepseek": COLUMNWISE, "square_inputs": SQUARES}
DEFAULT_RECIPE = "deepseek"

Settings = dict[str, Any]
BothWays = Sequence[Any]  # rowwise and columnwise, or None for what is not needed


class Weights(NamedTuple):
    """[..., N, K]. The master gets the gradient, and is quantised unless there are `rows`."""

    master: Tensor | None
    keeps: bool = True  # in FP8 for the backward pass, which otherwise quantises the master again
    rows: Quantized | None = None  # row-major
    columns: Quantized | None = None  # column-major. Without it, the backward pass transposes the rows


class _Call(NamedTuple):
    weights: tuple[Weights, ...]  # without their masters, which autograd must see as arguments
    dtype: torch.dtype
    recipe: str
    trains: bool
    settings: Settings
    limit: float | None = None


def check_recipe(name: Any) -> None:
    if not isinstance(name, str) or name not in RECIPES:
        raise ValueError(f"recipe is {name!r}; expected {' or '.join(map(repr, RECIPES))}")


def _call(weights: Sequence[Weights], dtype: torch.dtype, recipe: str, settings: Settings, limit: Any = None) -> _Call:
    """The backward pass may run on another thread, so it is told the settings. Compiled code reads them as it runs."""
    settings = settings if torch.compiler.is_compiling() else options.current(settings)._asdict()
    others = tuple(Weights(None, *w[1:]) for w in weights)
    return _Call(others, dtype, recipe, torch.is_grad_enabled(), settings, limit)


def _gradient_types(call: _Call, *tensors: Tensor | None) -> list[Any]:
    """None for each that needs no gradient. Autograd widens that of FP64."""
    dtypes = [x.dtype if call.trains and x is not None and x.requires_grad else None for x in tensors]
    return [torch.float32 if dtype == torch.float64 else dtype for dtype in dtypes]


def _both_ways(x: Tensor, rows: bool, columns: Format | None, offs: Tensor | None, settings: Settings) -> BothWays:
    if rows and columns:
        return cast_transpose(x, columns, settings, offs, rowwise=ROWWISE)
    return [
        laid_out(x, ROWWISE, True, settings) if rows else None,
        laid_out(x, columns, False, settings, offs) if columns else None,
    ]


def quantized(master: Tensor, keeps: bool, settings: Settings) -> BothWays:
    return cast_transpose(master, SQUARES, settings) if keeps else (laid_out(master, SQUARES, True, settings), None)


def _weights(master: Any, w: Weights, passes_gradient: bool, settings: Settings) -> tuple[Quantized, Any]:
    """For the forward pass, and what to save for the backward pass."""
    rows, columns = (w.rows, w.columns) if w.rows else quantized(master, passes_gradient and w.keeps, settings)
    return rows, (columns or (saved.across(rows) if w.rows else master)) if passes_gradient else None


def _product(a: Quantized, b: Quantized, offs: Tensor | None, settings: Settings, **keywords: Any) -> Tensor:
    """Groups take no residual."""
    if offs is None:
        return matmul(a, b, **keywords, **settings)
    return grouped_mm(a, b, offs=offs, out_dtype=keywords["out_dtype"], **settings)


def _backward(
    ctx: Any, gradients: Sequence[BothWays], x: BothWays, weights: Sequence[Any], dtypes: Sequence[Any], offs: Any
) -> list[Tensor | None]:
    """Of one input's products: its gradient, and each of the weights'. `x` is the saved parts, and `dtypes` as many."""
    for_x, for_weights, settings = None, [], ctx.settings
    for (rows, columns), w, dtype in zip(gradients, weights, dtypes[1:], strict=True):
        if dtypes[0]:
            w = laid_out(w, SQUARES, False, settings) if isinstance(w, Tensor) else w
            for_x = _product(rows, w, offs, settings, out_dtype=dtypes[0], residual=for_x)
        inputs = dtype and from_columns(x, RECIPES[ctx.recipe], offs, columns.shape[0])
        for_weights.append(dtype and _product(columns.mT, inputs, offs, settings, out_dtype=dtype))
    return [for_x, *for_weights]


def _for_products(gradient: Tensor, dtypes: Sequence[Any], offs: Tensor | None, settings: Settings) -> BothWays:
    """Of a product's result. `dtypes` are those of its input's gradient and its weight's."""
    return _both_ways(gradient, dtypes[0] is not None, dtypes[1] and COLUMNWISE, offs, settings)


class _Linears(torch.autograd.Function):
    """Of x, the masters and the biases. torch.compile leaves out ctx if a call has an argument for each parameter."""

    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        count, settings = len(call.weights), call.settings
        x, masters, biases = tensors[0], tensors[1 : 1 + count], tensors[1 + count :]
        ctx.settings, ctx.recipe, ctx.dtypes = settings, call.recipe, (dtypes := _gradient_types(call, x, *masters))
        rows, columns = _both_ways(x, True, RECIPES[call.recipe] if any(dtypes[1:]) else None, None, settings)
        results, kept = [], []
        for master, w, bias in zip(masters, call.weights, biases, strict=True):
            weights, to_save = _weights(master, w, dtypes[0] is not None, settings)
            results.append(matmul(rows, weights.mT, bias=bias, out_dtype=call.dtype, **settings))
            kept.append(to_save)
        if call.trains:
            saved.save(ctx, *stored(columns), *kept)
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        kept, (for_x, *dtypes) = saved.restored(ctx), ctx.dtypes
        each = [
            _for_products(x, (for_x, dtype), None, ctx.settings) for x, dtype in zip(gradients, dtypes, strict=True)
        ]
        biases = zip(gradients, ctx.needs_input_grad[2 + len(gradients) :], strict=True)
        for_biases = [x.sum(0, dtype=torch.float32) if is_needed else None for x, is_needed in biases]
        return None, *_backward(ctx, each, kept[:2], kept[2:], ctx.dtypes, None), *for_biases


def linears(
    x: Tensor, weights: Sequence[Weights], biases: Sequence[Any], dtype: torch.dtype, recipe: str = DEFAULT_RECIPE
) -> tuple[Tensor, ...]:
    """[T, K] by each [N, K]. They share one quantised x."""
    for w, bias in zip(weights, biases, strict=True):
        check_traceable(input=x, weight=w.master, bias=bias)
    return _Linears.apply(_call(weights, dtype, recipe, {}), x, *[w.master for w in weights], *biases)


class _Gated(torch.autograd.Function):
    """The masters are those of gate_up, or of gate and up; and then down's."""

    @staticmethod
    def forward(ctx: Any, call: _Call, offs: Any, bias: Any, residual: Any, x: Tensor, *masters: Any) -> Tensor:
        settings, inputs, dtypes = call.settings, RECIPES[call.recipe], _gradient_types(call, x, *masters)
        ctx.settings, ctx.recipe, ctx.limit, ctx.dtypes = settings, call.recipe, call.limit, dtypes
        goes_on, pairs = any(dtypes[:-1]), zip(masters[:-1], call.weights[:-1], strict=True)
        rows, columns = _both_ways(x, True, inputs if any(dtypes[1:-1]) else None, offs, settings)
        firsts = [_weights(master, w, dtypes[0] is not None, settings) for master, w in pairs]
        down, saved_down = _weights(masters[-1], call.weights[-1], goes_on, settings)

        if len(firsts) == 1:
            inner = _product(rows, firsts[0][0].mT, offs, settings, out_dtype=torch.bfloat16)
        else:
            inner = x.new_empty(x.shape[0], 2 * (width := down.shape[1]), dtype=torch.bfloat16)
            for (w, _), out in zip(firsts, (inner[:, :width], inner[:, width:]), strict=True):
                matmul(rows, w.mT, out=out, **settings)
        swiglu = Activation("swiglu", call.limit)
        rows, activation, gate_up = cast_transpose(inner, inputs, settings, offs, swiglu, rowwise=ROWWISE)
        if call.trains:
            parts = *stored(columns), *stored(activation if dtypes[-1] else None), *stored(gate_up if goes_on else None)
            saved.save(ctx, offs, *parts, *[w for _, w in firsts], saved_down)
        return _product(rows, down.mT, offs, settings, out_dtype=call.dtype, bias=bias, residual=residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (offs, *kept), settings, dtypes = saved.restored(ctx), ctx.settings, ctx.dtypes
        x, activation, gate_up, firsts = kept[:2], kept[2:4], kept[4:6], kept[6:-1]
        last = torch.bfloat16 if any(dtypes[:-1]) else None, dtypes[-1]
        outer = _for_products(gradient, last, offs, settings)
        inner, for_down = _backward(ctx, [outer], activation, kept[-1:], last, offs)
        found: list[Any] = [None] * len(dtypes[:-1])
        if inner is not None:
            swiglu, width = Activation("swiglu", ctx.limit), inner.shape[1]
            both = cast_transpose(inner, COLUMNWISE, settings, offs, swiglu, unchecked(gate_up[0], gate_up[1], ROWWISE))
            each = [both] if len(firsts) == 1 else [[y[:, :width] for y in both], [y[:, width:] for y in both]]
            found = _backward(ctx, each, x, firsts, dtypes[:-1], offs)
        for_bias = gradient.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return None, None, for_bias, gradient if ctx.needs_input_grad[3] else None, *found, for_down


def mlp(
    x: Tensor,
    weights: Sequence[Weights],
    dtype: torch.dtype,
    recipe: str = DEFAULT_RECIPE,
    *,
    limit: float | None = None,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    **settings: Any,
) -> Tensor:
    """residual + down(swiglu(gate(x), up(x))) + bias, for x [T, H].

    The weights are gate_up and down; or gate, up and down, with whole blocks between them. With `offs` they are two
    stacks of experts, which take nothing to add, and rows in no group give zeros.
    """
    for name, w in zip(("gate_up", "down") if len(weights) == 2 else ("gate", "up", "down"), weights, strict=True):
        check_traceable(**{name: w.master})
    check_traceable(x=x, offs=offs, down_bias=bias, residual=residual)
    call = _call(weights, dtype, recipe, settings, limit)
    return _Gated.apply(call, offs, bias, residual, x, *[w.master for w in weights])
