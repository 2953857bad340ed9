"""A product of many rows. Both operands are decoded into the cache, a K step at a time, and multiplied in tiles
whose sums stay in the registers. Each sum runs through K in order.

Ragged tiles are filled with any values, and their spare sums are dropped.
"""

from finegemm.backends.cpu.code import (
    F32,
    I8,
    LANES,
    Number,
    Value,
    as_value,
    call,
    default_float_mode,
    least,
    load,
    multiply_add,
    on_heap,
    prefetch,
    steps,
    store,
    vector,
    where,
)
from finegemm.backends.cpu.kernels.memory import load_some
from finegemm.backends.cpu.kernels.numbers import DECODED_SCALE, decoded, paired
from finegemm.backends.cpu.kernels.product import BLOCK_K, Arguments, Operand
from finegemm.backends.cpu.target import Target
from finegemm.backends.cpu.tasks import own_tasks

MOST_HEIGHT, MOST_WIDTH = 264, 256  # of a task; multiples of every tile's sides
UNROLLED = 4


def tile_of(target: Target) -> tuple[int, int]:
    """Its sums take three quarters of the registers."""
    width = max(2 * target.lanes, LANES)
    return target.registers * 3 // 4 * target.lanes // width, width


def _decode_rows(a: Operand, rows: Value, depth: Value, values: Value, target: Target) -> None:
    for row in steps(0, rows):
        e4m3 = a.at(least(row, a.task.rows - 1), 0)
        for k in steps(0, depth, LANES):
            some = decoded(load_some(I8, e4m3 + k, 1, depth - k), target) * DECODED_SCALE**-2  # undoes b's too
            if target.per_lane == 2:
                some = paired(some.pick(range(0, LANES, 2)), some.pick(range(1, LANES, 2)))
            store(some, values + (row * BLOCK_K + k) * (4 // target.per_lane))


def _decode_columns(e4m3: Value, depth: Value, values: Value, target: Target) -> None:
    """From [depth, width] bytes, with room for one more row."""
    _, width = tile_of(target)
    store(as_value(0, vector(I8, width)), e4m3 + depth * width)  # the last pair may need it
    for k in steps(0, depth, target.per_lane):
        for i in range(0, width, LANES):
            some = [decoded(load(vector(I8), e4m3 + (k + j) * width + i), target) for j in range(target.per_lane)]
            store(paired(*some) if some[1:] else some[0], values + (k // target.per_lane * width + i) * 4)


def _prefetch_step(x: Operand, first: Number, rows: Number, k: Value) -> None:
    for row in steps(first, as_value(first) + rows):
        for line in range(0, BLOCK_K, 64):
            prefetch(x.at(row, k + line))


def _copy_scales(x: Operand, first: Number, rows: Value, room: Number, k: Value, scales: Value) -> None:
    for i in steps(0, room):
        store(x.scale(x.scales_of(least(i, rows - 1) + first), k), scales + i * 4)


def _add_tile(
    a: Value, a_scales: Value, b: Value, b_scales: Value, depth: Value, totals: Value, target: Target
) -> None:
    """In lanes, a is [height, pitch], b [pitch, width] and the totals [height, width]."""
    pitch, depth = BLOCK_K // target.per_lane, (depth + target.per_lane - 1) // target.per_lane
    (height, width), register = tile_of(target), vector(F32, target.lanes)
    pieces = range(0, width * 4, target.lanes * 4)
    sums = [as_value(0.0, register)] * (height * len(pieces))

    def add_products(k: Value, count: int) -> None:
        left, right = a + k * 4, b + k * (width * 4)
        for step in range(count):
            weights = [load(register, right + (step * width * 4 + piece)) for piece in pieces]
            for i in range(height):
                value = as_value(load(F32, left + (i * pitch + step) * 4), register)
                for j, weight in enumerate(weights, i * len(pieces)):
                    sums[j] = multiply_add(value, weight, sums[j], target.per_lane)

    for line in range(0, height * width * 4, 64):
        prefetch(totals + line)
    for k in steps(0, depth & -UNROLLED, UNROLLED, sums):
        add_products(k, UNROLLED)
    for k in steps(depth & -UNROLLED, depth, 1, sums):
        add_products(k, 1)
    for i in range(height):
        a_scale = load(F32, a_scales + i * 4)
        for j, piece in enumerate(pieces, i * len(pieces)):
            factors, total = load(register, b_scales + piece) * a_scale, totals + (i * width * 4 + piece)
            store(multiply_add(sums[j], factors, load(register, total)), total)


def tiles(record: Value, *, target: Target) -> None:
    given, (height, width) = Arguments(record), tile_of(target)
    copy_bytes = given.constants.copy_bytes
    sizes = MOST_HEIGHT * BLOCK_K, MOST_HEIGHT * BLOCK_K * 4, MOST_HEIGHT * 4, BLOCK_K * width * 4, width * 4
    with (
        default_float_mode(target.family),
        on_heap(*sizes, MOST_HEIGHT * MOST_WIDTH * 4) as (e4m3, a_values, a_scales, b_values, b_scales, totals),
    ):
        for task in own_tasks(record):
            a, b = given.operands(task)
            # The totals are [columns / width, rows, width].
            rows, columns = (task.rows + height - 1) // height * height, task.columns + width - 1 & -width
            for i in steps(0, rows * columns, LANES):
                store(as_value(0.0, vector(F32)), totals + i * 4)

            for k in steps(0, task.part.depth, BLOCK_K):
                depth = least(task.part.depth - k, BLOCK_K)
                a_step = a.contiguous(a.step.differs(1), copy_bytes, e4m3, task.rows, k, depth)
                _decode_rows(a_step, rows, depth, a_values, target)
                _copy_scales(a, 0, task.rows, rows, k, a_scales)
                for column in steps(0, columns, width):
                    count = least(task.columns - column, width)
                    call(copy_bytes, e4m3, width, 1, b.at(column, k), b.step, b.pitch, depth, count)
                    is_last = column + width >= columns
                    _prefetch_step(b, where(is_last, 0, column + width), width, where(is_last, k + BLOCK_K, k))
                    _decode_columns(e4m3, depth, b_values, target)
                    _copy_scales(b, column, count, width, k, b_scales)
                    for row in steps(0, rows, height):
                        tile = totals + (column * rows + row * width) * 4
                        left = a_values + row * (BLOCK_K * 4 // target.per_lane)
                        _add_tile(left, a_scales + row * 4, b_values, b_scales, depth, tile, target)

            for column in steps(0, columns, width):
                count = least(task.columns - column, width)
                given.finish(task, totals + column * rows * 4, width * 4, column, count)
