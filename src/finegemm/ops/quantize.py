"""`quantize`."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from finegemm.backends.interface import Form, Groups, Quantization, RowFunction
from finegemm.backends.launches import copying
from finegemm.base.formats import ROW_BLOCK, Format, dtype_name, format_of, from_text
from finegemm.base.groups import room_for_blocks
from finegemm.base.layout import Layout, Sizes, contiguous_strides, padded_strides
from finegemm.base.monitoring import Work
from finegemm.base.operand import Operand, of_parts
from finegemm.base.quantized import Quantized, from_parts
from finegemm.base.quantized_groups import Offsets, in_groups, with_offsets
from finegemm.base.torch_private import run_once_when_compiled
from finegemm.ops import rows
from finegemm.ops.checks import (
    LONGEST_AXIS,
    NORM_WEIGHT,
    check_norm,
    check_quantize,
    check_switch,
    check_traceable,
    needs_gradient,
    norm_parts,
)
from finegemm.ops.dispatch import library
from finegemm.ops.dispatch.aliasing import overwriting
from finegemm.ops.dispatch.operation import Operation
from finegemm.ops.dispatch.plan import Plan

Part = TypeVar("Part")  # a Tensor or a Layout
Allocate = Callable[[Sizes, Sizes, torch.dtype], Part]  # takes a shape, strides and a dtype


@run_once_when_compiled  # which keeps the graph whole
def _warn_of_lost_gradient() -> None:
    warnings.warn(
        "finegemm: an argument needs a gradient, but none flows through quantize; multiply x itself, or use detach()",
        stacklevel=3,
    )


def quantize(
    x: Tensor,
    block: tuple[int | None, int | None] | None = None,
    *,
    format: str = "fp8",
    power_of_two: bool = False,
    offs: Tensor | None = None,
    counts: Tensor | None = None,
    out: Quantized | None = None,
    rms_norm: tuple[Tensor, float] | None = None,
    **settings: Any,
) -> Quantized:
    """Rounds `x` to a format with one scale for each block of its last two axes. No gradient flows through it.

    Args:
        x: a float tensor [..., rows, columns], in any strides.
        block: in FP8, (1, 128) for a left operand, which is the default, (128, 1) for a right one, and (128, 128) for
            either; also (32, 32), (1, 32), (1, None) and (None, None), where None is the whole axis. INT4 and INT8 take
            (1, None), or (1, a multiple of 32).
        format: "fp8", "mxfp8", "mxfp4", "nvfp4", "int4" or "int8". The default block is (1, 32) for the MX formats,
            (1, 16) for NVFP4, (1, 128) for INT4 and (1, None) for INT8.
        power_of_two: round each FP8 scale up to a power of two.
        offs: for x [T, columns] and block=(128, 1) or (128, 128), the groups' cumulative ends. Blocks then restart
            at each group, and the result serves only `grouped_mm` with the same offs.
        counts: for x [G, rows, columns] and block=(1, 128), how many rows of each matrix to quantise. The
            others are zero in a new result, and untouched in `out`.
        out: a Quantized of the same shape, format, block and power_of_two to write into.
        rms_norm: (weight, eps), to quantise the RMSNorm of x's rows, as in `matmul`.
        **settings: as in `finegemm.settings`, for this call.
    """
    weight, eps = norm_parts(rms_norm)
    if needs_gradient(x, weight):
        _warn_of_lost_gradient()
    check_switch("power_of_two", power_of_two)
    made = format_of(format, ROW_BLOCK if block is None and format == "fp8" else block, power_of_two)
    made = made._replace(global_scale=True) if made.name == "nvfp4" else made
    if out is None:
        return laid_out(x, made, offs is None and _is_row_major(x, made), settings, offs, counts, weight, eps)
    _operation((x, offs, counts, out, weight), (made, None, eps), settings)
    if offs is not None:
        out._offsets.remember(offs)  # type: ignore[attr-defined]
    return out


def _is_row_major(x: Any, format: Format) -> bool:
    """Of a new result. Square blocks follow x, which is not checked yet."""
    if 1 in format.block:
        return format.block[0] == 1
    has_strides = isinstance(x, Tensor) and x.ndim > 1 and x.layout == torch.strided and not x.is_nested
    return not has_strides or x.stride(-2) != 1 or x.stride(-1) == 1


def laid_out(
    x: Tensor,
    format: Format,
    row_major: bool,
    settings: dict[str, Any],
    offs: Tensor | None = None,
    counts: Tensor | None = None,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Quantized:
    """As `quantize`, with a result that is row-major or column-major as told."""
    parts = _operation((x, offs, counts, None, weight), (format, row_major, eps), settings)
    return from_parts(tuple(parts), format) if row_major else from_columns(parts, format, offs, x.shape[0])


def from_columns(parts: Sequence[Tensor], format: Format, offs: Tensor | None = None, length: int = 0) -> Quantized:
    """A column-major result from its stored tensors, which hold its transpose."""
    if offs is None:
        return from_parts(tuple(parts), format.mT, transposed=True)
    return in_groups(tuple(parts), format.mT, Offsets(offs, length), transposed=True)


def new_parts(
    allocate: Allocate[Part],
    sides: Sizes,
    format: Format,
    row_major: bool,
    groups: int | None,
    source: torch.dtype = torch.float32,
) -> list[Part]:
    """The stored tensors of a result, laid out as `matmul` reads them fastest: the data runs along the blocks, in
    aligned rows, and the scales of (1, 128) FP8 run across the rows. Blocks may restart at `groups`."""
    shape, format = (sides, format) if row_major else ((*sides[:-2], sides[-1], sides[-2]), format.mT)
    if groups is not None and not row_major:
        shape = sides[1], 128 * room_for_blocks(sides[0], groups)
    blocks, dtype = format.scales_shape(shape), format.scale_dtype_for(source)
    strides: Sizes = contiguous_strides(blocks)
    if format.block[0] == 1 and format.is_block_fp8:
        down = contiguous_strides(blocks[:-1])
        strides = (*down, padded_strides((1, down[0] * blocks[0]), dtype)[0])
    shape, ones = format.data_shape(shape), (*shape[:-2], 1, 1)
    parts = [allocate(shape, padded_strides(shape, format.dtype), format.dtype), allocate(blocks, strides, dtype)]
    return [*parts, allocate(ones, contiguous_strides(ones), torch.float32)] if format.global_scale else parts


def operand_of(parts: list[Layout], format: Format, row_major: bool) -> Operand:
    return of_parts(parts, format) if row_major else of_parts(parts, format.mT).mT


def blank_like(x: Tensor) -> Allocate[Tensor]:
    """For an operator's fake results."""
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=x.device)


def groups_of(entries: Layout, form: Form, length: int) -> Groups:
    return Groups(entries.as_strided((1, 1, *entries.shape), (0, 0, *entries.strides)), form, length, entries.shape[0])


def into_workspace(
    plan: Plan,
    x: Layout,
    format: Format,
    groups: Groups | None = None,
    row_major: bool | None = None,
    function: RowFunction | None = None,
) -> Operand:
    """For a later step of the plan. Rows past a count are left unset. A `function` keeps x's shape."""
    row_major = format.block[0] == 1 if row_major is None else row_major
    parts = new_parts(plan.workspace.take, x.shape, format, row_major, groups.number if groups else None)
    fill(plan, x, out := operand_of(parts, format, row_major), groups, function)
    return out


def _check(x: Layout, offs: Any, counts: Any, out: Any, weight: Any, format: Format, _: bool, eps: Any) -> None:
    check_quantize(x, offs, counts, out, format)
    check_norm("x", x, weight, eps)


def _plan(plan: Plan, _: None, x: Layout, offs: Any, counts: Any, out: Any, weight: Any, *choices: Any) -> Any:
    (name, sizes), (format, row_major, eps) = ("counts", counts) if offs is None else ("offs", offs), choices
    groups, parts = sizes and groups_of(sizes, "ends" if offs else "counts", x.shape[-2]), None
    if out:
        inputs = {"x": x, name: sizes, NORM_WEIGHT: weight}
        plan.add(overwriting("out.data", out.data, {**inputs, "out.scales": out.scales}))
        plan.add(overwriting("out.scales", out.scales, inputs))
        if top := out.global_scale:
            plan.add(overwriting("out.global_scale", top, {**inputs, "out": out._replace(global_scale=None)}))
    else:
        parts = new_parts(plan.allocate, x.shape, format, row_major, groups and groups.number, x.dtype)
        out = operand_of(parts, format, row_major)
        for part in parts if counts else ():
            plan.call(Tensor.zero_, part)
    fill(plan, x, out, groups, rows.norm_of(weight, eps))
    return parts


def work_of(shape: Sizes, job: Quantization) -> Work:
    name, (height, width) = "" if job.format.name == "fp8" else f"{job.format.name} ", job.format.public_block
    operation = f"quantize {name}{height or 'all '}x{width or ' all'}"
    operation += f" with {rows.operation_of(job.function)}" if job.function else ""
    return Work(operation, shape, dtype_name(job.x.dtype), "", "", 0, job.x.bytes + job.data.bytes + job.scales.bytes)


def fill(plan: Plan, x: Layout, out: Operand, groups: Groups | None, function: RowFunction | None = None) -> None:
    if x.is_empty or (groups and groups.number == 0):
        for part in () if groups else out.parts[1:]:  # a block that covers an empty axis
            plan.call(partial(Tensor.fill_, value=1), part)
        return
    if x.dtype == torch.float64:
        plan.add(copying(rounded := plan.workspace.rows(x.shape, torch.float32), x))
        x = rounded
    assert out.scales

    def compose() -> None:
        assert function
        with plan.workspace.borrowed():
            fill(plan, rows.into_workspace(plan, x, function), out, groups)

    # One-row blocks do not care where a matrix ends, so the whole batch can be one matrix.
    for row_axes in (x.ndim - 1 if out.format.block[0] == 1 and not (groups or out.global_scale) else 1, 1):
        source, data, scales = x.folded(row_axes), out.data.folded(row_axes), out.scales.folded(row_axes)
        top = out.global_scale and out.global_scale.folded()
        if source and data and scales and (top or not out.global_scale) and max(source.shape) <= LONGEST_AXIS:
            shape = x.shape[x.ndim == 3 and x.shape[0] == 1 and not x.strides[0] :]
            job = Quantization(source, data, scales, out.format, groups, global_scale=top, function=function)
            return plan.submit(job, partial(work_of, shape), compose if function else None)
    for i in range(x.shape[0]):
        fill(plan, x.select(i), out.viewed(Layout.select, i), None, function)


def _traced(_: None, settings: dict[str, Any], *arguments: Any) -> Any:
    x, offs, counts, out, weight, format, row_major, eps = arguments
    check_traceable(x=x, offs=offs, counts=counts, out=out, weight=weight)
    others = x.detach(), offs, counts, format.text
    last = *library.setting_arguments(settings), None if weight is None else weight.detach(), eps
    if out is None:
        return torch.ops.finegemm.quantize(*others, row_major, *last)
    return torch.ops.finegemm.quantize_into(*library.flattened(out)[:3], *others, *last)


_operation = Operation(("x", "offs", "counts", "out", NORM_WEIGHT), _check, _plan, _traced)
_PARAMETERS = "Tensor x, Tensor? offs, Tensor? counts, str format"


def _blank(x: Tensor, offs: Tensor | None, counts: Tensor | None, format: str, row_major: bool) -> list[Tensor]:
    groups = None if offs is None else offs.shape[0]
    return new_parts(blank_like(x), x.shape, from_text(format), row_major, groups, x.dtype)


@library.define(f"quantize({_PARAMETERS}, bool row_major", "Tensor[]", _blank, library.NORM)
def _quantize(*arguments: Any, **settings: Any) -> list[Tensor]:
    x, offs, counts, format, row_major, weight, eps = arguments
    return _operation.eagerly((x, offs, counts, None, weight), (from_text(format), row_major, eps), settings)


@library.define(
    f"quantize_into(Tensor(a!) data, Tensor(b!) scales, Tensor(c!)? global_scale, {_PARAMETERS}", later=library.NORM
)
def _quantize_into(data: Tensor, scales: Tensor, global_scale: Any, *others: Any, **settings: Any) -> None:
    x, offs, counts, format, weight, eps = others
    out: Any = library.joined(data, scales, global_scale, format)
    out = out if offs is None else with_offsets(out.mT, Offsets(offs, len(x))).mT
    _operation.eagerly((x, offs, counts, out, weight), (from_text(format), None, eps), settings)
