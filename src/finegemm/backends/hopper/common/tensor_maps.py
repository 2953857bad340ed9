"""Tensor maps: how TMA sees a matrix."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from finegemm.base.layout import Layout, padded_strides
from finegemm.jit import driver
from finegemm.jit.structs import TensorMap

LINE_BYTES = 128  # a line is what one K step takes of one row
_TYPE_NAMES = {
    torch.uint8: "UINT8",
    torch.int8: "UINT8",
    torch.float8_e4m3fn: "UINT8",
    torch.bfloat16: "BFLOAT16",
    torch.float16: "FLOAT16",
    torch.float32: "FLOAT32",
}


def can_map(layout: Layout) -> bool:
    """Whether a tensor map can describe the layout's rows.

    Rows that overlap, as expanded ones do, are left out. So are rows 4 GiB apart, too far for the gather's stride.
    """
    _, rows, columns = layout.shape
    return layout.has_aligned_rows() and (rows == 1 or columns <= layout.strides[1] < 2**32 // layout.dtype.itemsize)


Axis = tuple[int, int, int]  # its size, its stride in bytes, and the box's side
Encoder = Callable[[int], Any]  # from an address to the map there; needs a current context


@functools.lru_cache(4096)
def _encode(
    dtype: torch.dtype, columns: int, axes: tuple[Axis, ...], shift: int, fetch: int, line: int, address: int
) -> Any:
    cuda = driver.api()
    sizes, strides, sides = zip(*axes, strict=True)
    kind, *style = _constants(dtype, 1 + len(axes), fetch, line)
    encoded = cuda.cuTensorMapEncodeTiled(
        kind,
        1 + len(axes),
        address + shift,
        [*map(cuda.cuuint64_t, (columns, *sizes))],
        [*map(cuda.cuuint64_t, strides)],
        [*map(cuda.cuuint32_t, (line // dtype.itemsize, *sides))],
        *style,
    )
    return TensorMap.from_buffer_copy(TensorMap.from_address(driver.check(encoded).getPtr()))


@functools.cache
def _constants(dtype: torch.dtype, rank: int, fetch: int, line: int) -> tuple[Any, ...]:
    cuda = driver.api()
    return (
        getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPE_NAMES[dtype]}"),
        [cuda.cuuint32_t(1)] * rank,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{line}B"),
        getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetch}B"),
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def _encoder(
    layout: Layout, axes: list[Axis], shift: int = 0, fetch: int = LINE_BYTES, line: int = LINE_BYTES
) -> Encoder:
    """Boxes whose lines have `line` bytes. `axes` are all but the innermost."""
    return functools.partial(_encode, layout.dtype, layout.shape[2], tuple(axes), shift, fetch, line)


def _pitch(layout: Layout) -> int:
    """An axis of size 1 has no stride of its own, but the driver wants a valid one."""
    return (layout.strides[1] or padded_strides(layout.shape, layout.dtype)[1]) * layout.dtype.itemsize


def _batch_axis(layout: Layout) -> Axis:
    return (layout.shape[0], layout.byte_strides[0], 1) if layout.strides[0] else (1, _pitch(layout), 1)


def encoder(layout: Layout, box_lines: int, fetch: int = LINE_BYTES, line: int = LINE_BYTES) -> Encoder:
    """The axes are column, row, batch. L2 fetches `fetch` bytes at a time."""
    return _encoder(layout, [(layout.shape[1], _pitch(layout), box_lines), _batch_axis(layout)], 0, fetch, line)


def maps(
    data: Layout, lines: int, k_major: bool, fetch: int = LINE_BYTES, line: int = LINE_BYTES
) -> Callable[[Any, int], None]:
    """A function that fills in an operand's Maps for an address."""
    rows = data.shape[1]
    whole = encoder(data if k_major else data.mT, lines, fetch, line) if rows >= lines or not k_major else None
    last = encoder(data, rows % lines, fetch, line) if k_major and rows % lines else None

    def fill(maps: Any, address: int) -> None:
        if whole:
            maps.whole = whole(address)
        if last:
            maps.last = last(address)

    return fill


# TMA clips a box at a map's edges only. To clip it at any row, a map has the rows on two axes: as the lines of a short
# window, and as the position of that window.


def windows_from_each_row(layout: Layout, box_lines: int) -> Encoder:
    """For loads. The axes are column, line of 64, first row."""
    return _encoder(layout, [(64, _pitch(layout), box_lines), (layout.shape[1], _pitch(layout), 1)])


def windows_up_to_each_row(layout: Layout) -> Encoder:
    """For stores, which cannot start above a window. The axes are column, line of 16, end row, batch."""
    pitch = _pitch(layout)
    return _encoder(layout, [(16, pitch, 16), (layout.shape[1] + 1, pitch, 1), _batch_axis(layout)], -16 * pitch)
