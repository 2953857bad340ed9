"""Layers whose three products run in FP8, by DeepSeek-V3's recipe.

Activations and their gradients have blocks of 1x128, and of 128x1 for the weights' gradients. Weights have blocks of
128x128. The backward pass gets FP8 activations only.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from finegemm.backends.interface import Activation
from finegemm.base import options
from finegemm.base.formats import COLUMN_BLOCK, ROW_BLOCK, SQUARE_BLOCK, fp8
from finegemm.base.quantized import Quantized, stored, unchecked
from finegemm.ops.cast_transpose import cast_transpose
from finegemm.ops.checks import check_traceable
from finegemm.ops.grouped_mm import grouped_mm
from finegemm.ops.matmul import matmul
from finegemm.ops.quantize import from_columns, laid_out

ROWWISE, COLUMNWISE, WEIGHTS = map(fp8, (ROW_BLOCK, COLUMN_BLOCK, SQUARE_BLOCK))


def _settings() -> dict[str, Any]:
    """The backward pass may run on another thread. Compiled code reads them when it runs."""
    return {} if torch.compiler.is_compiling() else options.current()._asdict()


def _activations(
    x: Tensor, rows: bool, columns: bool, settings: dict[str, Any], offs: Tensor | None = None
) -> list[Any]:
    """Rowwise and columnwise, or None for what is not needed."""
    if rows and columns:
        return cast_transpose(x, COLUMNWISE, settings, offs)
    return [
        laid_out(x, ROWWISE, True, settings) if rows else None,
        laid_out(x, COLUMNWISE, False, settings, offs) if columns else None,
    ]


def _weights(w: Tensor, needed: bool, keeps: bool, settings: dict[str, Any]) -> tuple[Quantized, tuple[Any, Any]]:
    """Row-major, and what to save if the backward pass needs them: the column-major form, or else the master."""
    if needed and keeps:
        rows, columns = cast_transpose(w, WEIGHTS, settings)
        return rows, stored(columns)
    return laid_out(w, WEIGHTS, True, settings), (w if needed else None, None)


def _saved_weights(data: Tensor, scales: Tensor | None, settings: dict[str, Any]) -> Quantized:
    return laid_out(data, WEIGHTS, False, settings) if scales is None else from_columns((data, scales), WEIGHTS)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype, keeps: bool, trains: bool
    ) -> Tensor:
        ctx.settings = settings = _settings()
        ctx.dtypes = x.dtype, w.dtype
        x_rows, x_columns = _activations(x, True, trains and w.requires_grad, settings)
        w_rows, saved = _weights(w, trains and x.requires_grad, keeps, settings)
        ctx.save_for_backward(*stored(x_columns), *saved)
        return matmul(x_rows, w_rows.mT, bias=bias, out_dtype=dtype, **settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x_data, x_scales, w_data, w_scales), settings = ctx.saved_tensors, ctx.settings
        rows, columns = _activations(gradient, ctx.needs_input_grad[0], ctx.needs_input_grad[1], settings)
        for_x = for_w = for_bias = None
        if ctx.needs_input_grad[0]:
            for_x = matmul(rows, _saved_weights(w_data, w_scales, settings), out_dtype=ctx.dtypes[0], **settings)
        if ctx.needs_input_grad[1]:
            for_w = matmul(
                columns.mT, from_columns((x_data, x_scales), COLUMNWISE), out_dtype=ctx.dtypes[1], **settings
            )
        if ctx.needs_input_grad[2]:
            for_bias = gradient.sum(0, dtype=torch.float32)
        return for_x, for_w, for_bias, None, None, None


def linear(x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype, keeps_weights: bool) -> Tensor:
    """[T, K] by [N, K]. Unless it `keeps_weights` in FP8, the backward pass quantises them again."""
    check_traceable(input=x, weight=w, bias=bias)
    return _Linear.apply(x, w, bias, dtype, keeps_weights, torch.is_grad_enabled())


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        offs: Tensor,
        limit: float | None,
        dtype: torch.dtype,
        keeps: bool,
        trains: bool,
    ) -> Tensor:
        ctx.settings = settings = _settings()
        ctx.limit = limit
        ctx.dtypes = x.dtype, gate_up.dtype, down.dtype
        x_rows, x_columns = _activations(x, True, trains and gate_up.requires_grad, settings, offs)
        first, first_saved = _weights(gate_up, trains and x.requires_grad, keeps, settings)
        second, second_saved = _weights(down, trains and (x.requires_grad or gate_up.requires_grad), keeps, settings)
        inner = grouped_mm(x_rows, first.mT, offs=offs, **settings)
        rows, columns, inputs = cast_transpose(inner, COLUMNWISE, settings, offs, Activation("swiglu", limit))
        ctx.save_for_backward(offs, *stored(x_columns), *stored(columns), *stored(inputs), *first_saved, *second_saved)
        return grouped_mm(rows, second.mT, offs=offs, out_dtype=dtype, **settings)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (offs, *saved), settings = ctx.saved_tensors, ctx.settings
        x, activation, inputs, first, second = (saved[i : i + 2] for i in range(0, 10, 2))

        def product(a: Quantized, b: Quantized, dtype: torch.dtype) -> Tensor:
            return grouped_mm(a, b, offs=offs, out_dtype=dtype, **settings)

        def in_groups(parts: list[Tensor]) -> Quantized:
            return from_columns(parts, COLUMNWISE, offs, gradient.shape[0])

        for_x = for_gate_up = for_down = None
        goes_on = ctx.needs_input_grad[0] or ctx.needs_input_grad[1]
        rows, columns = _activations(gradient, goes_on, ctx.needs_input_grad[2], settings, offs)
        if ctx.needs_input_grad[2]:
            for_down = product(columns.mT, in_groups(activation), ctx.dtypes[2])
        if goes_on:
            inner = product(rows, _saved_weights(second[0], second[1], settings), torch.bfloat16)
            gate_up = unchecked(inputs[0], inputs[1], ROWWISE)
            rows, columns = cast_transpose(inner, COLUMNWISE, settings, offs, Activation("swiglu", ctx.limit), gate_up)
        if ctx.needs_input_grad[0]:
            for_x = product(rows, _saved_weights(first[0], first[1], settings), ctx.dtypes[0])
        if ctx.needs_input_grad[1]:
            for_gate_up = product(columns.mT, in_groups(x), ctx.dtypes[1])
        return for_x, for_gate_up, for_down, None, None, None, None, None


def experts(
    x: Tensor, gate_up: Tensor, down: Tensor, offs: Tensor, limit: float | None, dtype: torch.dtype, keeps_weights: bool
) -> Tensor:
    """down(swiglu(gate_up(x))) for rows that are sorted by expert. Rows in no group give zeros."""
    check_traceable(x=x, gate_up_proj=gate_up, down_proj=down, offs=offs)
    return _Experts.apply(x, gate_up, down, offs, limit, dtype, keeps_weights, torch.is_grad_enabled())
