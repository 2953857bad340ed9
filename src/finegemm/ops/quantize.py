"""`quantize`."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from finegemm import backends
from finegemm.backends.interface import Quantization
from finegemm.base.groups import room_for_blocks
from finegemm.base.layout import contiguous_strides, layout_of, padded_strides
from finegemm.base.monitoring import Work
from finegemm.base.options import Settings
from finegemm.base.quantized import FP8, Block, Quantized, scales_shape, unchecked
from finegemm.base.quantized_groups import Offsets, QuantizedGroups, in_groups, with_offsets
from finegemm.ops import library
from finegemm.ops.aliasing import check_distinct_elements, overlap_check
from finegemm.ops.calls import Run, dtype_name, groups_of, launch_of, monitored, stored
from finegemm.ops.checks import LONGEST_AXIS, check_quantize, check_traceable
from finegemm.ops.dispatch import Operation, Route

# Takes x, out, and offs or counts or None.
Fill = Callable[[Tensor, Any, Any], Quantized]


def _warn_of_lost_gradient() -> None:
    warnings.warn(
        "finegemm: x needs a gradient, but none flows through quantize; multiply x itself, or pass x.detach()",
        stacklevel=3,
    )


vars(_warn_of_lost_gradient)["_dynamo_marked_constant"] = True  # torch.compile runs it once, and keeps its graph whole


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
    block = tuple(block) if isinstance(block, list) else block
    return _operation((x, offs, counts, out), (block, power_of_two, None), settings)


def laid_out(x: Tensor, block: Block, row_major: bool, settings: dict[str, Any]) -> Quantized:
    """As `quantize`, with a result that is row-major or column-major as told."""
    return _operation((x, None, None, None), (block, False, row_major), settings)


def _check(x: Tensor, offs: Any, counts: Any, out: Any, block: Block, power_of_two: bool, _: bool | None) -> Block:
    return check_quantize(x, block, power_of_two, offs, counts, out)


def _is_row_major(x: Tensor, block: Block, row_major: bool | None) -> bool:
    """Of a new result. Unless told, square blocks follow x."""
    if row_major is not None:
        return row_major
    return block[0] == 1 or (block[1] != 1 and (x.stride(-2) != 1 or x.stride(-1) == 1))


def _allocator(
    x: Tensor, block: Block, power_of_two: bool, sizes: Tensor | None, row_major: bool | None
) -> Callable[[Any], Quantized]:
    return allocator(tuple(x.shape), x.device, block, power_of_two, sizes, _is_row_major(x, block, row_major))


def allocator(
    sides: tuple[int, ...],
    device: torch.device,
    block: Block,
    power_of_two: bool,
    sizes: Tensor | None,
    row_major: bool,
) -> Callable[[Any], Quantized]:
    """Makes results laid out as `matmul` reads them fastest: the data runs along the blocks, in aligned
    rows, and one-row blocks have their scales running across the rows. It takes the groups' sizes."""
    shape = sides if row_major else (*sides[:-2], sides[-1], sides[-2])
    if sizes is not None and not row_major:
        shape = sides[1], 128 * room_for_blocks(sides[0], sizes.shape[0])
    stored_block = block if row_major else (block[1], block[0])
    blocks = scales_shape(shape, stored_block)
    data_strides = padded_strides(shape, FP8)
    if stored_block[0] == 1:
        row_strides = contiguous_strides(blocks[:-1])
        scale_strides = (*row_strides, padded_strides((1, row_strides[0] * blocks[0]), torch.float32)[0])
    else:
        scale_strides = contiguous_strides(blocks)

    new_data = partial(torch.empty_strided, shape, data_strides, dtype=FP8, device=device)
    new_scales = partial(torch.empty_strided, blocks, scale_strides, dtype=torch.float32, device=device)
    if sizes is None or row_major:
        return lambda _: unchecked(new_data(), new_scales(), stored_block, power_of_two, not row_major)
    return lambda offs: in_groups(new_data(), new_scales(), power_of_two, Offsets(offs, sides[0]), transposed=True)


def quantizer(
    x: Tensor,
    block: Block,
    power_of_two: bool,
    settings: Settings,
    row_major: bool | None = None,
    sizes: Tensor | None = None,
) -> tuple[Callable[..., Quantized], Quantized]:
    """A function that quantises any tensor laid out like `x`, and a blank laid out like its results.

    The function takes offs or counts laid out like `sizes`, if that is given. Rows past a count are left unset.
    """
    allocate = _allocator(x, block, power_of_two, sizes, row_major)
    blank = allocate(sizes)
    fill = _find_fill(x, blank, sizes, settings)

    def quantized(x: Tensor, sizes: Tensor | None = None) -> Quantized:
        return fill(x, allocate(sizes), sizes)

    vars(quantized)["launch"] = launch_of(fill)
    return quantized, blank


def _cleared(result: Quantized) -> Quantized:
    result._data.zero_()
    result._scales.zero_()
    return result


def _find_route(block: Block, settings: Settings, *arguments: Any) -> Route:
    x, offs, counts, out, _, power_of_two, row_major = arguments
    sizes = counts if offs is None else offs
    if out is None:
        allocate = _allocator(x, block, power_of_two, sizes, row_major)
        fill = _find_fill(x, allocate(sizes), sizes, settings)
        if counts is not None:
            return lambda x, _, counts, out: fill(x, _cleared(allocate(counts)), counts)
        return lambda x, offs, _, out: fill(x, allocate(offs), offs)

    check_distinct_elements("out.data", out._data)
    check_distinct_elements("out.scales", out._scales)
    fill = _find_fill(x, out, sizes, settings)
    inputs = {"x": x, "counts" if block[0] == 1 else "offs": sizes}
    check_data = overlap_check("out.data", out._data, {**inputs, "out.scales": out._scales})
    check_scales = overlap_check("out.scales", out._scales, inputs)

    def into_out(x: Tensor, offs: Tensor | None, counts: Tensor, out: Quantized) -> Quantized:
        sizes = counts if offs is None else offs
        check_data(out._data, x, sizes, out._scales)
        check_scales(out._scales, x, sizes)
        torch.autograd.graph.increment_version((out._data, out._scales))
        if isinstance(out, QuantizedGroups):
            out._offsets.remember(sizes)
        return fill(x, out, sizes)

    return into_out


def run_of(job: Quantization, shape: tuple[int, ...], settings: Settings) -> Run:
    backend, traffic = backends.choose(settings.backend, job.device), job.x.bytes + job.data.bytes + job.scales.bytes
    work = Work(f"quantize {job.block[0]}x{job.block[1]}", shape, dtype_name(job.x.dtype), backend.NAME, "", 0, traffic)
    return monitored(lambda: backend.prepare_quantization(job, settings), work, job.device)


def _find_fill(x: Tensor, out: Quantized, sizes: Tensor | None, settings: Settings) -> Fill:
    block, power_of_two = out.block, out.power_of_two

    def each_in_first_axis(x: Tensor, out: Quantized, _: None) -> Quantized:
        for i in range(len(x)):
            quantize(x[i], block, power_of_two=power_of_two, out=out[i], **settings._asdict())
        return out

    def in_fp32(x: Tensor, out: Quantized, sizes: Tensor | None) -> Quantized:
        named = {"counts" if block[0] == 1 else "offs": sizes, **settings._asdict()}
        return quantize(x.float(), block, power_of_two=power_of_two, out=out, **named)

    if x.numel() == 0 or (sizes is not None and len(sizes) == 0):
        return lambda x, out, sizes: out
    if x.dtype == torch.float64:
        return in_fp32
    # One-row blocks do not care where a matrix ends, so the whole batch can be one matrix.
    for row_axes in (x.ndim - 1 if block[0] == 1 and sizes is None else 1, 1):
        source, data, scales = (layout_of(tensor, row_axes) for tensor in (x, out.data, out.scales))
        if source and data and scales and max(source.shape) <= LONGEST_AXIS:
            break
    else:
        return each_in_first_axis

    groups = None if sizes is None else groups_of(sizes, "counts" if block[0] == 1 else "ends", x.shape[-2])
    run = run_of(Quantization(source, data, scales, block, power_of_two, x.device, groups), tuple(x.shape), settings)

    def directly(x: Tensor, out: Quantized, sizes: Tensor | None) -> Quantized:
        run(x, out._data, out._scales, sizes)
        return out

    vars(directly)["launch"] = launch_of(run)
    return directly


def _traced(block: Block, settings: dict[str, Any], *arguments: Any) -> Quantized:
    x, offs, counts, out, _, power_of_two, row_major = arguments
    check_traceable(x=x, offs=offs, counts=counts, out=out)
    others = x.detach(), list(block), power_of_two, offs, counts
    if out is not None:
        if offs is not None:
            out._offsets.remember(offs)
        torch.ops.finegemm.quantize_into(out.data, out.scales, *others, *library.setting_arguments(settings))
        return out
    row_major = _is_row_major(x, block, row_major)
    data, scales = torch.ops.finegemm.quantize(*others, row_major, *library.setting_arguments(settings))
    if offs is not None:
        return in_groups(data, scales, power_of_two, Offsets(offs, x.shape[0]), transposed=True)
    return unchecked(data, scales, block if row_major else (block[1], block[0]), power_of_two, not row_major)


_operation = Operation(("x", "offs", "counts", "out"), _check, _find_route, _traced)
_PARAMETERS = "Tensor x, int[] block, bool power_of_two, Tensor? offs, Tensor? counts"


def _blank(x: Tensor, block: list[int], power_of_two: bool, offs: Any, counts: Any, row_major: bool) -> Any:
    sizes = counts if offs is None else offs
    return stored(_allocator(x, (block[0], block[1]), power_of_two, sizes, row_major)(offs))


@library.define(f"quantize({_PARAMETERS}, bool row_major", "(Tensor, Tensor)", _blank)
def _quantize(x: Tensor, *arguments: Any, **settings: Any) -> Any:
    block, power_of_two, offs, counts, row_major = arguments
    return stored(_operation.eagerly((x, offs, counts, None), (tuple(block), power_of_two, row_major), settings))


@library.define(f"quantize_into(Tensor(a!) data, Tensor(b!) scales, {_PARAMETERS}")
def _quantize_into(data: Tensor, scales: Tensor, x: Tensor, *arguments: Any, **settings: Any) -> None:
    block, power_of_two, offs, counts = arguments
    out = Quantized(data, scales, block, power_of_two)
    if offs is not None:
        out = with_offsets(out, Offsets(offs, len(x)))
    _operation.eagerly((x, offs, counts, out), (tuple(block), power_of_two, None), settings)
