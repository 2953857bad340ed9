"""From DeepGEMM's data and scales to an operand in one of our formats. Most are read where they lie."""

import torch
from torch import Tensor

from finegemm.backends.launches import copying
from finegemm.backends.plain.pieces import whole_rows
from finegemm.base.formats import E4M3, E8M0, ROW_BLOCK, SCALED, SQUARE_BLOCK, WHOLE, Block, Format, fp8
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.notices import warn_once
from finegemm.base.operand import Described, Operand
from finegemm.base.quantized import unchecked
from finegemm.compat.deep_gemm._arguments import check_axes
from finegemm.ops.checks import check_tensor
from finegemm.ops.dispatch.plan import Plan
from finegemm.ops.indexer import FP4_TYPES
from finegemm.ops.product import WIDENED_AT_ONCE

MXFP4 = SCALED["mxfp4"]


def operand(
    plan: Plan, name: str, data: Layout, scales: Layout | None, block: Block | None, axes: int, transposed: bool = False
) -> Described:
    """As [..., rows, K]. If `transposed`, the last two axes are the other way round."""
    check_axes(axes, name, data)
    if scales is None:
        return data.mT if transposed else data
    check_axes(axes, f"{name}'s scales", scales)
    if scales.dtype not in (torch.int32, *SCALED["fp8"].scale_types):
        raise TypeError(f"{name}'s scales are {scales.dtype}; expected float32, or packed powers of two in int32")
    check_tensor(f"{name}'s data", data, (E4M3, *FP4_TYPES))
    if transposed:
        data, scales = data.mT, scales.mT
    shape, is_fp4 = data.shape, data.dtype != E4M3
    if is_fp4:  # the contiguous axis is the halved one
        shape = (MXFP4.mT if data.is_column_major else MXFP4).values_shape(shape)
    if block is None:  # packed scales come with one for each row of b too
        block = ROW_BLOCK if name == "a" or scales.shape[-2] == shape[-2] > 1 else SQUARE_BLOCK
    format = fp8(block)
    _check_scales(name, data, scales, shape, format)
    scales = _readable(plan, scales, format, shape, transposed)
    if not is_fp4:
        return Operand(data, scales, format)
    data = data._replace(dtype=torch.uint8)
    if (block, scales.dtype) == (MXFP4.block, E8M0) and not (data.is_column_major or MXFP4.misfit(shape)):
        return Operand(data, scales, MXFP4)
    return Operand(_in_e4m3(plan, data, shape), scales, format)


def stored_shape(shape: tuple[int, ...], format: Format, dtype: torch.dtype) -> tuple[int, ...]:
    """Of the scales for values of that shape. An int32 holds four along K."""
    *others, count = format.scales_shape(shape)
    return *others, ceil_div(count, 4) if dtype == torch.int32 else count


def _check_scales(name: str, data: Layout, scales: Layout, shape: tuple[int, ...], format: Format) -> None:
    if scales.device != data.device:
        raise ValueError(f"{name}'s scales is on {scales.device} and data on {data.device}; move them to one device")
    if scales.shape != (expected := stored_shape(shape, format, scales.dtype)):
        halved = " in FP4, two to a byte along the contiguous axis," * (shape != data.shape)
        packed = ", with four in an int32" * (scales.dtype == torch.int32)
        raise ValueError(
            f"{name}'s scales has shape {scales.shape}; values of shape {shape}{halved} in blocks of {format.block} "
            f"need {expected}{packed}. The recipe sets the blocks"
        )


def _readable(plan: Plan, scales: Layout, format: Format, shape: tuple[int, ...], transposed: bool) -> Layout:
    """In a type that the format's kernels read, after at most one copy."""
    if scales.dtype in format.scale_types:
        return scales
    is_packed, count = scales.dtype == torch.int32, format.scales_shape(shape)[-1]
    *batch, rows, columns = scales.shape
    if format.is_block_fp8:
        wide = plan.workspace.rows((*batch, 4 * columns if is_packed else columns, rows), torch.float32).mT
        if not wide.is_empty:
            plan.call(_unpack if is_packed else Tensor.copy_, wide, scales)
        return wide.narrow(-1, 0, count)
    if not scales.is_empty and (transposed or scales.strides[-1] != 1):  # torch views only a last axis as bytes
        plan.add(copying(words := plan.workspace.rows(scales.shape, torch.int32), scales))
        scales = words
    return scales._replace(shape=(*batch, rows, count), strides=(*scales.byte_strides[:-1], 1), dtype=E8M0)


def _unpack(out: Tensor, words: Tensor) -> None:
    out.unflatten(-1, (-1, 4)).copy_(words[..., None].view(E8M0))


def _in_e4m3(plan: Plan, codes: Layout, shape: tuple[int, ...]) -> Layout:
    """For FP4 that is not MXFP4. e4m3 holds every e2m1 value, and takes any scales."""
    values = plan.workspace.rows(shape, E4M3)
    at_once = WIDENED_AT_ONCE[plan.device.type == "cpu"] // 4  # the temporaries are FP32

    def decode(out: Tensor, codes: Tensor) -> None:
        one = codes.new_ones((), dtype=torch.float32)
        for piece in whole_rows(out.shape, at_once):
            out[piece] = unchecked(codes[piece], one, MXFP4.in_blocks((1, WHOLE))).dequantize()

    if not values.is_empty:
        warn_once(
            "FP4 is copied to FP8 on every call unless it is K-major, with a packed scale for each 32 values; "
            "pass float32 scales through transform_sf_into_required_layout once"
        )
        plan.call(decode, *[(x.mT if codes.is_column_major else x).matrices for x in (values, codes)])
    return values
