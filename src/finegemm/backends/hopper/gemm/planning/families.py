"""The finite set of GEMM variants that the planners choose from."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from finegemm.backends.hopper.gemm.variants import (
    DECODERS,
    Grouping,
    LoadFusion,
    StoreFusion,
    Variant,
    has_row_scales,
)
from finegemm.base.formats import BF16, FP16, ROW_BLOCK, SCALED, Format, fp8
from finegemm.base.integers import ceil_div

FP8, FP8_BY_ROW = fp8(), fp8(ROW_BLOCK)


def _tiles(block_ns_by_block_m: dict[int, tuple[int, ...]]) -> list[tuple[int, int]]:
    return [(block_m, block_n) for block_m, choices in block_ns_by_block_m.items() for block_n in choices]


# Many widths, so that some tile fills the last wave of any shape.
_TMA_TILES = _tiles(
    {64: (64, 80, 96, 112, 128, 160, 192, 256), 128: (64, 96, 112, 128, 144, 160, 176, 192, 224, 256), 192: (128,)}
)
_SPLIT_K_TILES = _tiles({64: (32, 48, 64, 80, 128), 128: (48, 64, 96, 112, 128)})
_SWAPPED_TILES = _tiles({64: (8, 16, 32), 128: (8,)})
# For the rarer kinds of product. An MN-major operand comes in boxes of 64 rows.
_FEW_TMA_TILES = _tiles({64: (64,), 128: (64, 128, 192, 256)})
_FEW_SPLIT_K_TILES = _tiles({64: (64,), 128: (128,)})


def _buffers(block_n: int, outer: bool) -> int:
    """Room for all of a warp's boxes of a tile, where that leaves four stages."""
    return block_n // 32 if outer else ceil_div(block_n, 64) if block_n <= 192 else 2


def _has_tma_store(format: Format, tma_dtype: torch.dtype | None) -> bool:
    """From one 16-bit type to the other is too rare for kernels of its own."""
    return tma_dtype is not None and (format.is_scaled or tma_dtype in (format.dtype, torch.float32))


@functools.cache
def family(format: Format, tma_dtype: torch.dtype | None, a_k_major: bool, b_k_major: bool) -> tuple[Variant, ...]:
    """The variants for one kind of product. `tma_dtype` is the result's type, if TMA can store it."""
    column_scales = has_row_scales(format)
    common = a_k_major and b_k_major and not column_scales
    tma_tiles = _TMA_TILES if common and tma_dtype != torch.float32 else _FEW_TMA_TILES
    if column_scales:  # three accumulators
        tma_tiles = [tile for tile in tma_tiles if tile[1] <= 128]
    if not _has_tma_store(format, tma_dtype):
        tma_tiles = []

    base = Variant(format, 0, 0, a_k_major=a_k_major, b_k_major=b_k_major)
    by_tma = base._replace(tma_dtype=tma_dtype)
    swapped = Variant(FP8_BY_ROW if format.is_scaled else format, 0, 0, swapped=True, a_k_major=b_k_major)
    return (
        *(by_tma._replace(block_m=m, block_n=n, buffers=_buffers(n, column_scales)) for m, n in tma_tiles),
        *(base._replace(block_m=m, block_n=n) for m, n in (_SPLIT_K_TILES if common else _FEW_SPLIT_K_TILES)),
        *(swapped._replace(block_m=m, block_n=n) for m, n in (_SWAPPED_TILES if a_k_major else [])),
    )


GAPPED = tuple(
    Variant(FP8, block_m, block_n, torch.bfloat16, _buffers(block_n, outer=False), epilogue="gaps")
    for block_m, block_n in _tiles({64: (64, 128, 256), 128: (64, 128, 256)})
)
BATCH_SUMS = (
    *(Variant(BF16, 128, block_n, torch.float32, 2, grouping="batch") for block_n in (128, 192, 256)),
    Variant(BF16, 64, 64, torch.float32, 2, grouping="batch"),
)


def grouped_variant(
    grouping: Grouping, format: Format, tma_dtype: torch.dtype | None, b_k_major: bool, epilogue: StoreFusion = ""
) -> Variant:
    """One variant serves each kind of grouped product, since its tiles fit themselves to the groups' rows."""
    square = Variant(format, 128, 128, None, 0, False, grouping != "k" or format.is_scaled, b_k_major, grouping)
    if epilogue == "gated":  # only `moe` asks for it, and gathers its rows
        square, tma_dtype = square._replace(prologue="gather", epilogue=epilogue), format.dtype
    elif not _has_tma_store(format, tma_dtype):
        return square
    block_n = 128 if square.column_scales else 256
    return square._replace(block_n=block_n, tma_dtype=tma_dtype, buffers=_buffers(block_n, square.column_scales))


# For the usual FP8 product, where the usual variant's tiles would be too few to put every SM on the weights.
SMALL_GROUPED = Variant(FP8, 64, 128, torch.bfloat16, _buffers(128, outer=False), grouping="rows")
# Likewise for `moe`'s first product. Of a pair of CTAs, one has the gate's columns and the other the up weights'.
PAIRED_GATED = SMALL_GROUPED._replace(tma_dtype=FP8.dtype, buffers=4, prologue="gather", epilogue="gated")

# Rows of the weights, tokens, teams, and the values that a team takes of a K step: for 4 bits, and for 8.
_WIDENING_TILES = [
    (64, 8, 4, 128, 128),
    (64, 16, 4, 128, 128),
    (192, 16, 2, 128, 128),
    (64, 32, 4, 128, 64),
    (192, 32, 1, 256, 128),
    (64, 64, 2, 128, 64),
    (192, 64, 1, 128, 64),
    (64, 128, 2, 64, 64),
    (128, 128, 1, 128, 64),
    (192, 128, 1, 128, 64),
    (192, 128, 1, 64, 64),  # leaves room to split K
    (128, 256, 1, 64, 64),
]
_GROUPED_WIDENING_TILES = [
    (128, 8, 2, 128, 128),
    (192, 16, 2, 128, 128),
    (192, 32, 1, 256, 128),
    (192, 48, 1, 256, 128),
    (192, 96, 1, 128, 64),
    (192, 160, 1, 128, 64),
]
# Likewise for MXFP4 with FP8 tokens.
_FP8_TILES = [
    (64, 8, 4, 128),
    (64, 16, 4, 128),
    (192, 16, 1, 256),
    (64, 32, 4, 128),
    (192, 32, 1, 256),
    (64, 64, 2, 128),
    (192, 64, 1, 256),
    (64, 128, 2, 128),
    (128, 96, 1, 128),
    (128, 128, 1, 128),
    (128, 160, 1, 128),
]
_GROUPED_FP8_TILES = [
    (128, 8, 2, 256),
    (192, 16, 1, 256),
    (192, 32, 1, 256),
    (192, 48, 1, 256),
    (128, 96, 1, 128),
    (128, 152, 1, 128),
]


def _widening(decoder: str, format: Format, tiles: list[Any], **fields: Any) -> list[Variant]:
    base, has_bytes = Variant(format, 0, 0, swapped=True, decoder=decoder, **fields), SCALED[decoder].bits == 8
    found = (base._replace(block_m=m, block_n=n, teams=teams, team_k=ks[has_bytes]) for m, n, teams, *ks in tiles)
    return list(dict.fromkeys(found))


@functools.cache
def widening(decoder: str, format: Format, tma_dtype: torch.dtype | None) -> list[Variant]:
    found = _widening(decoder, format, _FP8_TILES if format.is_scaled else _WIDENING_TILES)
    return found + [found[-1]._replace(tma_dtype=tma_dtype, buffers=2)] * (tma_dtype == format.dtype)


@functools.cache
def grouped_widening(decoder: str, format: Format, epilogue: StoreFusion) -> list[Variant]:
    """From the narrowest to the widest."""
    tiles = _GROUPED_FP8_TILES if format.is_scaled else _GROUPED_WIDENING_TILES
    return _widening(decoder, format, tiles, grouping="rows", epilogue=epilogue)


_SWITCH, _HALVES = (False, True), (BF16, FP16)
_RESULTS = torch.bfloat16, torch.float16, torch.float32


def with_prologues(variants: Iterable[Variant]) -> Iterator[Variant]:
    """Those of them that can norm or quantise their tokens, with each prologue that does."""
    for variant in variants:
        is_narrow = variant.swapped and variant.block_n == 8 and not variant.is_grouped
        if is_narrow and variant.a_k_major:
            quantizers: list[LoadFusion] = ["quantize"] if variant.decoder else ["quantize", "quantize by row"]
            if variant.scaled:
                yield from (variant._replace(prologue=x, x_dtype=half.dtype) for x in quantizers for half in _HALVES)
            else:
                yield variant._replace(prologue="norm", x_dtype=variant.format.dtype)


def dense_variants() -> list[Variant]:
    kinds = [(FP8, True, True), (FP8_BY_ROW, True, True), *itertools.product(_HALVES, _SWITCH, _SWITCH)]
    families = (family(format, out, *majors) for format, *majors in kinds for out in _RESULTS)
    return list(dict.fromkeys(itertools.chain(*families)))


def grouped_variants() -> list[Variant]:
    kinds: list[tuple[Any, ...]] = [*itertools.product(["rows", "k"], (FP8, FP8_BY_ROW), [True])]
    kinds += *itertools.product(["rows"], _HALVES, _SWITCH), *itertools.product(["k"], _HALVES, [False])
    kinds += itertools.product(["rows"], (FP8, *_HALVES), [True], ["gated"])
    found = (grouped_variant(form, format, out, *rest) for form, format, *rest in kinds for out in (None, *_RESULTS))
    return [*dict.fromkeys(found), SMALL_GROUPED, PAIRED_GATED]


def widening_variants(decoders: Iterable[str] = DECODERS) -> list[Variant]:
    kinds = [(name, format) for name in decoders for format in (*_HALVES, *[FP8_BY_ROW] * (name == "mxfp4"))]
    dense = (widening(name, format, format.dtype if not format.is_scaled else None) for name, format in kinds)
    grouped = (grouped_widening(*kind, epilogue) for kind in kinds for epilogue in ("", "gated"))
    return list(itertools.chain(*dense, *grouped))
