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
    """Whether the copy engine can walk the layout's rows. Rows that overlap, as expanded ones do, are left out."""
    _, rows, columns = layout.shape
    return layout.has_aligned_rows() and (rows == 1 or layout.strides[1] >= columns)


def encoder(layout: Layout, box_lines: int) -> Callable[[int], Any]:
    """From an address to the map of `layout` there, with boxes of 128-byte lines. Needs a current context."""
    cuda = driver.api()
    batch, rows, columns = layout.shape
    # An axis of size 1 has no stride of its own, but the driver wants a valid one.
    row_stride = layout.byte_strides[1] or padded_strides(layout.shape, layout.dtype)[1] * layout.dtype.itemsize
    batch_stride = layout.byte_strides[0]
    kind = getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{_TYPE_NAMES[layout.dtype]}")
    description = (
        [cuda.cuuint64_t(size) for size in (columns, rows, batch if batch_stride else 1)],
        [cuda.cuuint64_t(stride) for stride in (row_stride, batch_stride or row_stride)],
        [cuda.cuuint32_t(size) for size in (LINE_BYTES // layout.dtype.itemsize, box_lines, 1)],
        [cuda.cuuint32_t(1)] * 3,
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @functools.lru_cache(256)
    def encode(address: int) -> Any:
        encoded = driver.check(cuda.cuTensorMapEncodeTiled(kind, 3, address, *description))
        return TensorMap.from_buffer_copy(TensorMap.from_address(encoded.getPtr()))

    return encode
