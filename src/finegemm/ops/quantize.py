"""`quantize`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from finegemm.backends.interface import Form, Groups, Quantization
from finegemm.backends.launches import copying
from finegemm.base.formats import SCALED, SQUARE_BLOCK, Block, Format, dtype_name, fp8
from finegemm.base.groups import room_for_blocks
from finegemm.base.layout import Layout, Sizes, contiguous_strides, padded_strides
from finegemm.base.monitoring import Work
from finegemm.base.operand import Operand
from finegemm.base.quantized import Quantized, unchecked
from finegemm.base.quantized_groups import Offsets, in_groups, with_offsets
from finegemm.base.torch_private import run_once_when_compiled
from finegemm.ops.checks import LONGEST_AXIS, check_quantize, check_switch, check_traceable
from finegemm.ops.dispatch import library
from finegemm.ops.dispatch.aliasing import overwriting
from finegemm.ops.dispatch.operation import Operation
from finegemm.ops.dispatch.plan import Plan

Part = TypeVar("Part")  # a Tensor or a Layout
Allocate = Callable[[Sizes, Sizes, torch.dtype], Part]  # takes a shape, strides and a dtype


@run_once_when_compiled  # which keeps the graph whole
def _warn_of_lost_gradient() -> None:
    warnings.warn(
        "finegemm: x needs a gradient, but none flows through quantize; multiply x itself, or pass x.detach()",
        stacklevel=3,
    )


def quantize(
    x: Tensor,
    block: Block = (1, 128),
    *,
    power_of_two: bool = False,
    offs: Tensor | None = None,
    counts: Tensor | None = None,
    out: Quantized | None = None,
    **settings: Any,
) -> Quantized:
    """Rounds `x` to FP8 e4m3, with one FP32 scale for each block of its last two axes. No gradient flows through it.

    Args:
        x: a float tensor [..., rows, columns], in any strides.
        block: (1, 128) for a left operand, (128, 1) for a right one, (128, 128) for either.
        power_of_two: round each scale up to a power of two.
        offs: for x [T, columns] and block=(128, 1), the groups' cumulative ends. Blocks then restart at each
            group, and the result serves only `grouped_mm` with the same offs.
        counts: for x [G, rows, columns] and block=(1, 128), how many rows of each matrix to quantise. The
            others are zero in a new result, and untouched in `out`.
        out: a Quantized of the same shape, block and power_of_two to write into.
        **settings: as in `finegemm.settings`, for this call.
    """
    if getattr(x, "requires_grad", False) and torch.is_grad_enabled():
        _warn_of_lost_gradient()
    check_switch("power_of_two", power_of_two)
    format = fp8(block, power_of_two)
    if out is None:
        return laid_out(x, format, _is_row_major(x, format), settings, offs, counts)
    _operation((x, offs, counts, out), (format, None), settings)
    if offs is not None:
        out._offsets.remember(offs)  # type: ignore[attr-defined]
    return out


def _is_row_major(x: Any, format: Format) -> bool:
    """Of a new result. Square blocks follow x, which is not checked yet."""
    if format.block != SQUARE_BLOCK:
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
) -> Quantized:
    """As `quantize`, with a result that is row-major or column-major as told."""
    data, scales = _operation((x, offs, counts, None), (format, row_major), settings)
    return unchecked(data, scales, format) if row_major else from_columns(data, scales, format, offs, x.shape[0])


def from_columns(data: Tensor, scales: Tensor, format: Format, offs: Tensor | None = None, rows: int = 0) -> Quantized:
    """A column-major result from its stored tensors, which hold its transpose."""
    if offs is None:
        return unchecked(data, scales, format.mT, transposed=True)
    return in_groups(data, scales, format.mT, Offsets(offs, rows), transposed=True)


def new_parts(
    allocate: Allocate[Part], sides: Sizes, format: Format, row_major: bool, groups: int | None
) -> list[Part]:
    """The stored tensors of a result, laid out as `matmul` reads them fastest: the data runs along the blocks, in
    aligned rows, and one-row blocks have their scales running across the rows. Blocks may restart at `groups`."""
    shape, format = (sides, format) if row_major else ((*sides[:-2], sides[-1], sides[-2]), format.mT)
    if groups is not None and not row_major:
        shape = sides[1], 128 * room_for_blocks(sides[0], groups)
    assert format.scale_dtype
    blocks = format.scales_shape(shape)
    strides: Sizes = contiguous_strides(blocks)
    if format.block[0] == 1:
        rows = contiguous_strides(blocks[:-1])
        strides = (*rows, padded_strides((1, rows[0] * blocks[0]), format.scale_dtype)[0])
    data = allocate(shape, padded_strides(shape, format.dtype), format.dtype)
    return [data, allocate(blocks, strides, format.scale_dtype)]


def operand_of(parts: list[Layout], format: Format, row_major: bool) -> Operand:
    return Operand(parts[0], parts[1], format) if row_major else Operand(parts[0].mT, parts[1].mT, format)


def blank_like(x: Tensor) -> Allocate[Tensor]:
    """For an operator's fake results."""
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=x.device)


def groups_of(entries: Layout, form: Form, length: int) -> Groups:
    return Groups(entries.as_strided((1, 1, *entries.shape), (0, 0, *entries.strides)), form, length, entries.shape[0])


def into_workspace(
    plan: Plan, x: Layout, format: Format, groups: Groups | None = None, row_major: bool | None = None
) -> Operand:
    """For a later step of the plan. Rows past a count are left unset."""
    row_major = format.block[0] == 1 if row_major is None else row_major
    parts = new_parts(plan.workspace.take, x.shape, format, row_major, groups.number if groups else None)
    fill(plan, x, out := operand_of(parts, format, row_major), groups)
    return out


def _plan(plan: Plan, _: None, x: Layout, offs: Any, counts: Any, out: Any, format: Format, row_major: bool) -> Any:
    name, sizes = ("counts", counts) if offs is None else ("offs", offs)
    groups, parts = sizes and groups_of(sizes, "ends" if offs else "counts", x.shape[-2]), None
    if out:
        plan.add(overwriting("out.data", out.data, {"x": x, name: sizes, "out.scales": out.scales}))
        plan.add(overwriting("out.scales", out.scales, {"x": x, name: sizes}))
    else:
        parts = new_parts(plan.allocate, x.shape, format, row_major, groups and groups.number)
        out = operand_of(parts, format, row_major)
        for part in parts if counts else ():
            plan.call(Tensor.zero_, part)
    fill(plan, x, out, groups)
    return parts


def work_of(shape: Sizes, job: Quantization) -> Work:
    (rows, columns), traffic = job.format.block, job.x.bytes + job.data.bytes + job.scales.bytes
    return Work(f"quantize {rows}x{columns}", shape, dtype_name(job.x.dtype), "", "", 0, traffic)


def fill(plan: Plan, x: Layout, out: Operand, groups: Groups | None) -> None:
    if x.is_empty or (groups and groups.number == 0):
        return
    if x.dtype == torch.float64:
        plan.add(copying(rounded := plan.workspace.rows(x.shape, torch.float32), x))
        x = rounded
    assert out.scales
    # One-row blocks do not care where a matrix ends, so the whole batch can be one matrix.
    for row_axes in (x.ndim - 1 if out.format.block[0] == 1 and not groups else 1, 1):
        source, data, scales = x.folded(row_axes), out.data.folded(row_axes), out.scales.folded(row_axes)
        if source and data and scales and max(source.shape) <= LONGEST_AXIS:
            shape = x.shape[x.ndim == 3 and x.shape[0] == 1 and not x.strides[0] :]
            return plan.submit(Quantization(source, data, scales, out.format, groups), partial(work_of, shape))
    for i in range(x.shape[0]):
        fill(plan, x.select(i), out.viewed(Layout.select, i), None)


def _traced(_: None, settings: dict[str, Any], *arguments: Any) -> Any:
    x, offs, counts, out, format, row_major = arguments
    check_traceable(x=x, offs=offs, counts=counts, out=out)
    others, chosen = (x.detach(), offs, counts, format.text), library.setting_arguments(settings)
    if out is None:
        return torch.ops.finegemm.quantize(*others, row_major, *chosen)
    return torch.ops.finegemm.quantize_into(out.data, out.scales, *others, *chosen)


_operation = Operation(("x", "offs", "counts", "out"), lambda *given: check_quantize(*given[:5]), _plan, _traced)
_PARAMETERS = "Tensor x, Tensor? offs, Tensor? counts, str format"


def _blank(x: Tensor, offs: Tensor | None, counts: Tensor | None, format: str, row_major: bool) -> Any:
    return tuple(new_parts(blank_like(x), x.shape, SCALED[format], row_major, None if offs is None else offs.shape[0]))


@library.define(f"quantize({_PARAMETERS}, bool row_major", "(Tensor, Tensor)", _blank)
def _quantize(x: Tensor, offs: Any, counts: Any, format: str, row_major: bool, **settings: Any) -> Any:
    return tuple(_operation.eagerly((x, offs, counts, None), (SCALED[format], row_major), settings))


@library.define(f"quantize_into(Tensor(a!) data, Tensor(b!) scales, {_PARAMETERS}")
def _quantize_into(
    data: Tensor, scales: Tensor, x: Tensor, offs: Any, counts: Any, format: str, **settings: Any
) -> None:
    out = unchecked(data, scales, SCALED[format])
    out = out if offs is None else with_offsets(out, Offsets(offs, len(x)))
    _operation.eagerly((x, offs, counts, out), (SCALED[format], None), settings)
