"""Quantises as reference/quantize.py does. A program takes whole scale blocks."""

import triton
import triton.language as tl

from finegemm.backends.triton.kernels.groups import ends_of, entry, rows_in_slot
from finegemm.backends.triton.kernels.indexing import at, own_tile
from finegemm.backends.triton.kernels.numbers import codes_of, widened


@triton.jit
def _magnitudes(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF  # as integers, NaN is the largest


@triton.jit
def _rounded_up(scale: tl.tensor, power_of_two: tl.tensor) -> tl.tensor:
    power = ((scale.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where((power_of_two != 0) & (scale == scale), power, scale)


@triton.jit
def _store(targets: tl.tensor, scaled: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(targets, codes_of(scaled) if targets.dtype.element_ty == tl.uint8 else scaled.to(tl.float8e4nv), wanted)


@triton.jit
def quantize(
    x: tl.tuple,
    data: tl.tuple,
    scales: tl.tuple,
    groups: tl.tuple,
    shape: tl.tuple,
    tiles: tl.tuple,
    smallest_amax: tl.tensor,
    power_of_two: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SCALE_BLOCK_M: tl.constexpr,
    SCALE_BLOCK_N: tl.constexpr,
    FORM: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    ROOM: tl.constexpr,
) -> None:
    """`shape` is the data's. `smallest_amax` is the bits of an FP32 value."""
    height, width = shape
    batch, slot, tile_column = own_tile(tiles)
    rows = (slot.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    columns = (tile_column.to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    if FORM == "counts":
        height = tl.minimum(entry(groups, batch), height)
    sources, wanted = rows, (rows < height) & (columns < width)
    present = wanted
    if FORM == "ends":
        group, first, end = rows_in_slot(ends_of(groups, FORM, ALIGNMENT, ROOM), slot, BLOCK_M)
        sources = (first + tl.arange(0, BLOCK_M))[:, None]
        present = (sources < tl.where(group < groups[2], end, 0)) & (columns < width)
    values = widened(tl.load(at(x, batch, sources, columns), present, other=0.0))

    amax, scale_rows, scale_columns = _magnitudes(values), rows, columns
    if SCALE_BLOCK_N > 1:
        amax, scale_columns = tl.max(amax, 1, keep_dims=True), tl.full((1, 1), tile_column, tl.int32)
    if SCALE_BLOCK_M > 1:
        amax, scale_rows = tl.max(amax, 0, keep_dims=True), tl.full((1, 1), slot, tl.int32)
    scale = _rounded_up(tl.maximum(amax, smallest_amax).to(tl.float32, bitcast=True) * (1 / 448), power_of_two)
    tl.store(at(scales, batch, scale_rows, scale_columns), scale, (scale_rows < height) & (scale_columns < width))

    scaled = values * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
    _store(at(data, batch, rows, columns), scaled, wanted)


@triton.jit
def quantize_rows(
    x: tl.tuple,
    data: tl.tuple,
    scales: tl.tuple,
    shape: tl.tuple,
    tiles: tl.tuple,
    smallest_amax: tl.tensor,
    power_of_two: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """One scale for each row. The second pass finds the rows in the cache."""
    height, width = shape
    batch, slot, _ = own_tile(tiles)
    rows, columns = (slot.to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None], tl.arange(0, BLOCK_N)[None, :]
    largest = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, width, BLOCK_N):
        wanted = (rows < height) & (columns < width - start)
        values = widened(tl.load(at(x, batch, rows, start + columns), wanted, other=0.0))
        largest = tl.maximum(largest, _magnitudes(values))
    amax = tl.maximum(tl.max(largest, 1, keep_dims=True), smallest_amax).to(tl.float32, bitcast=True)
    scale = _rounded_up(tl.div_rn(amax, tl.full(amax.shape, 448.0, tl.float32)), power_of_two)
    tl.store(at(scales, batch, rows, 0), scale, rows < height)

    for start in range(0, width, BLOCK_N):
        wanted = (rows < height) & (columns < width - start)
        values = widened(tl.load(at(x, batch, rows, start + columns), wanted, other=0.0))
        _store(at(data, batch, rows, start + columns), tl.div_rn(values, scale.broadcast_to(values.shape)), wanted)
