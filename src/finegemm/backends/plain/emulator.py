"""The steps of emulated products in torch's integer operations, piece by piece."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from finegemm.backends.emulator import ALL_ZERO, NOT_FINITE, PRECISIONS, UNIT, Integers
from finegemm.backends.plain.pieces import PIECE_ELEMENTS
from finegemm.base import moduli
from finegemm.base.moduli import MODULI
from finegemm.base.options import Settings

_K_STEP, DIGIT_BITS = 1024, 16


def _row_slices(length: int, width: int) -> Iterator[slice]:
    """Of rows that are `width` long."""
    step = max(PIECE_ELEMENTS // width, 1)
    return (slice(first, first + step) for first in range(0, length, step))


def _matrices(room: Tensor, count: int, rows: int, columns: int) -> Tensor:
    return room[: count * rows * columns].view(count, rows, columns)


def _decoded(values: Tensor, balance: Tensor | None) -> tuple[Tensor, Tensor]:
    """Magnitudes as mantissa * 2^exponent, in int64. A mantissa is 0 or has 53 bits; Inf and NaN become 0."""
    fractions, exponents = torch.frexp(values.double().nan_to_num(0, 0, 0).abs())
    return (fractions * 2.0**53).long(), exponents.long() - 53 + (0 if balance is None else balance)


def _shifts(operand: Integers) -> Tensor:
    return (operand.width - operand.norms.long()) // UNIT


def _survey(values: Tensor, balance: Tensor | None) -> Tensor:
    mantissas, exponents = _decoded(values, balance)
    zero = mantissas == 0
    logs = mantissas.double().log2() + exponents
    top = logs.amax(1)
    relative = logs - top[:, None]
    magnitudes = relative.exp2()
    two_norm, one_norm = magnitudes.square().sum(1).log2() / 2, magnitudes.sum(1).log2()
    sag = -relative.masked_fill(zero, 0).mean(1)
    lowest = ((mantissas & -mantissas).double().log2().round() + exponents).masked_fill(zero, math.inf).amin(1)

    def above(log: Tensor) -> Tensor:
        return (log * UNIT).ceil() + 1

    norm = above(top + two_norm)
    table = torch.stack([norm, zero.sum(1), norm - lowest * UNIT, *map(above, (sag, two_norm + sag, one_norm + sag))])
    table.masked_fill_(zero.all(1), 0)[0].masked_fill_(zero.all(1), ALL_ZERO)
    table[0].masked_fill_(~values.isfinite().all(1), NOT_FINITE)
    return table.int()


def _carried(digits: Tensor) -> tuple[Tensor, Tensor]:
    """The same integers in proper digits along the first axis, and whether they are negative."""
    carry, proper = torch.zeros_like(digits[0]), torch.empty_like(digits)
    for d, digit in enumerate(digits):
        proper[d], carry = (digit + carry) % 2**DIGIT_BITS, (digit + carry) >> DIGIT_BITS
    return proper, carry < 0


def _recovered(residues: Tensor) -> tuple[Tensor, Tensor]:
    """The digits of the integers' magnitudes, and whether they are negative."""
    count, columns = len(residues), residues.double().flatten(1)
    length = moduli.period(count).bit_length() // DIGIT_BITS + 1
    terms = [moduli.digits(value, DIGIT_BITS, length) for value in (*moduli.cofactors(count), moduli.period(count))]
    turns = (columns / columns.new_tensor(MODULI[:count])[:, None]).sum(0, keepdim=True).round()
    digits = (columns.new_tensor(terms).mT @ torch.cat([columns, -turns])).long().view(length, *residues.shape[1:])
    negative = _carried(digits)[1]
    return _carried(torch.where(negative, -digits, digits))[0], negative


def _rounded(digits: Tensor, exponents: Tensor, dtype: torch.dtype) -> Tensor:
    """The nearest values to digits * 2^exponents."""
    precision, number = PRECISIONS[dtype], torch.finfo(dtype)
    lowest = round(math.log2(number.smallest_normal)) - precision + 1
    places = torch.arange(len(digits), device=digits.device)[:, None, None] * DIGIT_BITS
    length = torch.where(digits > 0, torch.frexp(digits.double())[1] + places, 0).amax(0)
    dropped = torch.maximum(length - precision, lowest - exponents)
    # Two more bits than are kept: the half, and whether anything lies below it.
    moves = places - dropped + 2
    left, right = moves.clamp(0, 62), (-moves).clamp(0, DIGIT_BITS)
    kept = (digits >> right << left).sum(0) | (digits >> right << right != digits).any(0)
    mantissas = (kept + 1 + (kept >> 2 & 1)) >> 2
    infinite_field = 2 ** (number.bits - precision) - 1
    steps = (exponents + dropped - lowest).clamp(max=infinite_field - 1)
    bits = torch.where(steps == infinite_field - 1, 2 ** (precision - 1), mantissas) + (steps << precision - 1)
    return bits.masked_fill(length == 0, 0).to(torch.int64 if number.bits == 64 else torch.int32).view(dtype)


class Emulator:
    def __init__(self, device: torch.device, settings: Settings) -> None:
        pass

    def survey(self, values: Tensor, balance: Tensor | None, largest: Tensor | None = None) -> Tensor:
        table = torch.cat([_survey(values[rows], balance) for rows in _row_slices(*values.shape)], 1)
        if largest is not None:
            largest.clamp_(min=table.amax(1))
        return table[0]

    def split(self, operand: Integers, count: int, inverted: bool, residues: Tensor) -> None:
        factors = moduli.inverses(count) if inverted else [1] * count
        powers = [[(factor << i) % p for i in range(96)] for factor, p in zip(factors, MODULI, strict=False)]
        tables = torch.tensor(powers, device=residues.device)
        matrices = _matrices(residues, count, *operand.values.shape)
        for rows in _row_slices(*operand.values.shape):
            piece = operand.piece(rows.start, rows.stop)
            mantissas, exponents = _decoded(piece.values, piece.balance)
            exponents += _shifts(piece)[:, None]
            kept = (mantissas.double() / (1 << (-exponents).clamp(0, 62))).round().long()
            signed, raised = torch.where(piece.values < 0, -kept, kept), exponents.clamp(0, 95)
            for matrix, p, table in zip(matrices, MODULI, tables, strict=False):
                matrix[rows] = signed % p * table[raised] % p

    def multiply(
        self, a: Tensor, b: Tensor, count: int, shape: tuple[int, int, int], products: Tensor, skipped: int = 0
    ) -> None:
        m, n, k = shape
        lefts, rights = _matrices(a, count, m, k)[:, skipped:], _matrices(b, count, n, k)
        results = _matrices(products, count, m - skipped, n)
        for left, right, product, modulus in zip(lefts, rights, results, MODULI, strict=False):
            for rows in _row_slices(m - skipped, _K_STEP):
                for columns in _row_slices(n, _K_STEP):
                    pairs = zip(left[rows].split(_K_STEP, 1), right[columns].split(_K_STEP, 1), strict=True)
                    product[rows, columns] = sum(x.double() @ y.double().mT for x, y in pairs) % modulus  # all exact

    def recombine(
        self, products: Tensor, count: int, a: Integers, b: Integers, out: Tensor, addend: Tensor | None, negated: bool
    ) -> None:
        for rows in _row_slices(len(out), count * out.shape[1]):
            digits, negative = _recovered(_matrices(products, count, *out.shape)[:, rows])
            magnitudes = _rounded(digits, -_shifts(a)[rows, None] - _shifts(b), out.dtype)
            result = torch.where(negative != negated, -magnitudes, magnitudes)
            result.masked_fill_(torch.maximum(a.norms[rows, None], b.norms) == NOT_FINITE, math.nan)
            out[rows] = result if addend is None else result + addend[rows]
