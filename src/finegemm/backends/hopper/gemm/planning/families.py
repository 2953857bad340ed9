"""The finite set of GEMM variants that the planners choose from."""

import functools
import itertools
from typing import Any

import torch

from finegemm.backends.hopper.gemm.variants import Schedule, Variant
from finegemm.base.integers import ceil_div
from finegemm.base.quantized import FP8

Tiles = list[tuple[int, int]]


def _tiles(columns_by_rows: dict[int, tuple[int, ...]]) -> Tiles:
    return [(rows, columns) for rows, choices in columns_by_rows.items() for columns in choices]


# Many widths, so that some tile fills the last wave of any shape.
_BOXED = _tiles(
    {64: (64, 80, 96, 112, 128, 160, 192, 256), 128: (64, 96, 112, 128, 144, 160, 176, 192, 224, 256), 192: (128,)}
)
_SUMMED = _tiles({64: (32, 48, 64, 80, 128), 128: (48, 64, 96, 112, 128)})
_SWAPPED = _tiles({64: (8, 16, 32), 128: (8,)})
# For the rarer kinds of product. An MN-major operand comes in boxes of 64 rows.
_FEW_BOXED = _tiles({64: (64,), 128: (64, 128, 192, 256)})
_FEW_SUMMED = _tiles({64: (64,), 128: (128,)})


def _buffers(columns: int, outer: bool) -> int:
    """Room for a warp's whole share of the tile where that leaves four stages."""
    return columns // 32 if outer else ceil_div(columns, 64) if columns <= 192 else 2


def _has_boxes(dtype: torch.dtype, box_dtype: torch.dtype | None) -> bool:
    """From one 16-bit type to the other is too rare for kernels of its own."""
    return box_dtype is not None and (dtype in (FP8, box_dtype) or box_dtype == torch.float32)


@functools.cache
def family(
    dtype: torch.dtype, box_dtype: torch.dtype | None, column_scales: bool, a_k_major: bool, b_k_major: bool
) -> tuple[Variant, ...]:
    """The variants for one kind of product. `box_dtype` is the result's type, if the copy engine can store it."""
    common = a_k_major and b_k_major and not column_scales
    boxed = _BOXED if common and box_dtype != torch.float32 else _FEW_BOXED
    if column_scales:  # three accumulators
        boxed = [tile for tile in boxed if tile[1] <= 128]
    if not _has_boxes(dtype, box_dtype):
        boxed = []

    base = Variant(dtype, 0, 0, column_scales=column_scales, a_k_major=a_k_major, b_k_major=b_k_major)
    swapped = Variant(dtype, 0, 0, swapped=True, column_scales=dtype == FP8, a_k_major=b_k_major)
    return (
        *(base._replace(rows=r, columns=c, box_dtype=box_dtype, buffers=_buffers(c, column_scales)) for r, c in boxed),
        *(base._replace(rows=r, columns=c) for r, c in (_SUMMED if common else _FEW_SUMMED)),
        *(swapped._replace(rows=r, columns=c) for r, c in (_SWAPPED if a_k_major else [])),
    )


GAPPED = tuple(
    Variant(FP8, rows, columns, torch.bfloat16, _buffers(columns, outer=False), gaps=True)
    for rows, columns in _tiles({64: (64, 128, 256), 128: (64, 128, 256)})
)
BATCH_SUMS = (
    *(Variant(torch.bfloat16, 128, columns, torch.float32, 2, sums_batch=True) for columns in (128, 192, 256)),
    Variant(torch.bfloat16, 64, 64, torch.float32, 2, sums_batch=True),
)


def grouped_variant(
    schedule: Schedule, dtype: torch.dtype, box_dtype: torch.dtype | None, column_scales: bool, b_k_major: bool
) -> Variant:
    """One serves each kind of grouped product, since its tiles fit themselves to the groups."""
    a_k_major = schedule != "k" or dtype == FP8
    square = Variant(dtype, 128, 128, None, 0, False, column_scales, a_k_major, b_k_major, schedule)
    if schedule == "gated":
        box_dtype = dtype
    elif not _has_boxes(dtype, box_dtype):
        return square
    columns = 128 if column_scales else 256
    return square._replace(columns=columns, box_dtype=box_dtype, buffers=_buffers(columns, column_scales))


_SWITCH, _HALVES = (False, True), (torch.bfloat16, torch.float16)
_RESULTS = (*_HALVES, torch.float32)


def dense_variants() -> list[Variant]:
    kinds = [(FP8, column_scales, True, True) for column_scales in _SWITCH]
    kinds += itertools.product(_HALVES, [False], _SWITCH, _SWITCH)
    families = (family(dtype, out, *rest) for dtype, *rest in kinds for out in _RESULTS)
    return list(dict.fromkeys(itertools.chain(*families)))


def grouped_variants() -> list[Variant]:
    kinds: list[tuple[Any, ...]] = [("rows", FP8, False, True), ("rows", FP8, True, True), ("k", FP8, True, True)]
    kinds += itertools.product(["rows"], _HALVES, [False], _SWITCH)
    kinds += itertools.product(["k"], _HALVES, [False], [False])
    kinds += itertools.product(["gated"], (FP8, *_HALVES), [False], [True])
    found = (grouped_variant(form, dtype, out, *rest) for form, dtype, *rest in kinds for out in (None, *_RESULTS))
    return list(dict.fromkeys(found))
