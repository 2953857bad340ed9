"""Casts to FP8 with DeepGEMM's rounding, whose smallest scale is far larger than `finegemm.quantize`'s."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.functional import pad

from finegemm.backends.interface import Quantization
from finegemm.base import integers
from finegemm.base.formats import E4M3, ROW_BLOCK, fp8
from finegemm.base.layout import Layout
from finegemm.base.tracing import check_memory, is_traced
from finegemm.compat.deep_gemm._arguments import unpack_ue8m0_from_int
from finegemm.compat.deep_gemm._knobs import knobs
from finegemm.compat.deep_gemm._operations import operation
from finegemm.ops import quantize
from finegemm.ops.checks import RESULT_TYPES
from finegemm.ops.dispatch.plan import Plan

__all__ = [
    "align",
    "cast_back_from_fp4",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp4",
    "per_token_cast_to_fp8",
    "transpose_packed_fp4",
    "unpack_ue8m0_from_int",
]


_SMALLEST_AMAX = 1e-4

# Callers may name the arguments, so these keep DeepGEMM's.


def ceil_div(x: int, y: int) -> int:
    return integers.ceil_div(x, y)


def align(x: int, y: int) -> int:
    return integers.round_up(x, y)


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """The least power of two that is at least |x|, within 2^-126 and 2^127."""
    bits = x.float().abs().view(torch.int32)
    return (((bits >> 23) + (bits & 0x7FFFFF != 0)).clamp(1, 254) << 23).view(torch.float32)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """The exponents of each four neighbouring powers of two, lowest byte first. Zeros fill the last word."""
    check_memory(x=x)
    exponents = (x.float().view(torch.int32) >> 23).to(torch.uint8)
    padded = pad(exponents, (0, -x.shape[-1] % 4))
    return padded.flatten().view(torch.int32).view(*x.shape[:-1], padded.shape[-1] // 4)


def _cast(x: Tensor, axes: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """With one scale over `axes`, which it keeps."""
    values = x.float()
    scales = (values.abs().amax(tuple(axes), keepdim=True) if axes else values.abs()).clamp(min=_SMALLEST_AMAX) / 448
    scales = ceil_to_ue8m0(scales) if use_ue8m0 else scales
    return (values * (1 / scales)).to(E4M3), scales


def _cast_in_blocks(x: Tensor, height: int, width: int, use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    if x.ndim != 2:
        raise RuntimeError(f"x has shape {tuple(x.shape)}; expected two axes")
    check_memory(x=x)
    rows, columns = x.shape
    padded = pad(x, (0, -columns % width, 0, -rows % height))
    data, scales = _cast(
        padded.reshape(ceil_div(rows, height), height, ceil_div(columns, width), width), (1, 3), use_ue8m0
    )
    return data.reshape(padded.shape)[:rows, :columns].contiguous(), scales[:, 0, :, 0].contiguous()


@operation(tensors=1)
def _cast_rows(plan: Plan, x: Layout, use_ue8m0: bool) -> list[Layout]:
    """In one kernel, since layers do it on every call."""
    format = fp8(ROW_BLOCK, use_ue8m0)
    data, scales = plan.contiguous(x.shape, E4M3), plan.contiguous(format.scales_shape(x.shape), torch.float32)
    job = Quantization(x.matrices, data.matrices, scales.matrices, format, smallest_amax=_SMALLEST_AMAX)
    plan.submit(job, partial(quantize.work_of, x.shape))
    return [data, scales]


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    if use_packed_ue8m0 and not use_ue8m0:
        raise RuntimeError("use_packed_ue8m0 is True, but only powers of two can be packed; set use_ue8m0 too")
    usual = x.is_cuda and x.ndim == 2 and x.dtype in RESULT_TYPES and x.numel() and gran_k == 128
    if usual and not is_traced():
        data, scales = _cast_rows((x,), (bool(use_ue8m0),), knobs)
    else:
        data, scales = _cast_in_blocks(x, 1, gran_k, use_ue8m0)
    return data, pack_ue8m0_to_int(scales) if use_packed_ue8m0 else scales


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    return _cast_in_blocks(x, gran_k, gran_k, use_ue8m0)


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    return _cast_in_blocks(x, gran_k, 1, use_ue8m0)


def per_custom_dims_cast_to_fp8(x: Tensor, dims: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """One scale for each index of `dims`."""
    check_memory(x=x)
    kept = {dim % x.ndim for dim in dims}
    data, scales = _cast(x, [axis for axis in range(x.ndim) if axis not in kept], use_ue8m0)
    return data, scales.squeeze()


def _no_fp4(*arguments: Any, **keywords: Any) -> NoReturn:
    raise NotImplementedError("finegemm has no FP4 kernels, since Hopper has no FP4 tensor cores; use FP8")


per_token_cast_to_fp4 = cast_back_from_fp4 = transpose_packed_fp4 = _no_fp4
