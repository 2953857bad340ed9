"""Tensor maps: how the copy engine sees a matrix."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from finegemm.backends.hopper.variants import LINE_BYTES
from finegemm.base.layout import Layout, padded_strides
from finegemm.jit import driver
from finegemm.jit.structs import TensorMap

_TYPE_NAMES = {
    torch.float8_e4m3fn: "UINT8",
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float32: "FLOAT32",
}


def can_map(layout: Layout) -> bool:
    """Whether the copy engine can walk the layout's rows.

    Rows that overlap, as expanded ones do, are left out. So are rows 4 GiB apart, which the gather cannot step over.
    """
    _, rows, columns = layout.shape
    return layout.has_aligned_rows() and (rows == 1 or columns <= layout.strides[1] < 2**32 // layout.dtype.itemsize)


Encoder = Callable[[int], Any]  # from an address to the map there; needs a current context


def _encoder(layout: Layout, axes: list[tuple[int, int, int]], shift: int = 0) -> Encoder:
    """Boxes of 128-byte lines. `axes` has the size, byte stride and box side of each axis but the innermost."""
    cuda = driver.api()
    sizes, strides, sides = zip(*axes, strict=True)
    kind = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPE_NAMES[layout.dtype]}")
    description = (
        [cuda.cuuint64_t(size) for size in (layout.shape[2], *sizes)],
        [cuda.cuuint64_t(stride) for stride in strides],
        [cuda.cuuint32_t(side) for side in (LINE_BYTES // layout.dtype.itemsize, *sides)],
        [cuda.cuuint32_t(1)] * (1 + len(axes)),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @functools.lru_cache(256)
    def encode(address: int) -> Any:
        encoded = driver.check(cuda.cuTensorMapEncodeTiled(kind, 1 + len(axes), address + shift, *description))
        return TensorMap.from_buffer_copy(TensorMap.from_address(encoded.getPtr()))

    return encode


def _pitch(layout: Layout) -> int:
    """An axis of size 1 has no stride of its own, but the driver wants a valid one."""
    return layout.byte_strides[1] or padded_strides(layout.shape, layout.dtype)[1] * layout.dtype.itemsize


def _batch_axis(layout: Layout) -> tuple[int, int, int]:
    return (layout.shape[0], layout.byte_strides[0], 1) if layout.strides[0] else (1, _pitch(layout), 1)


def encoder(layout: Layout, box_lines: int) -> Encoder:
    """The axes are column, row, batch."""
    return _encoder(layout, [(layout.shape[1], _pitch(layout), box_lines), _batch_axis(layout)])


# The copy engine clips a box at a map's edges only. To clip it at any row, a map sees the rows twice: as the lines
# of a short window, and as the places of that window.


def windows_from_each_row(layout: Layout, box_lines: int) -> Encoder:
    """For loads. The axes are column, line of 64, first row."""
    return _encoder(layout, [(64, _pitch(layout), box_lines), (layout.shape[1], _pitch(layout), 1)])


def windows_up_to_each_row(layout: Layout) -> Encoder:
    """For stores, which cannot start above a window. The axes are column, line of 16, end row, batch."""
    pitch = _pitch(layout)
    return _encoder(layout, [(16, pitch, 16), (layout.shape[1] + 1, pitch, 1), _batch_axis(layout)], -16 * pitch)
