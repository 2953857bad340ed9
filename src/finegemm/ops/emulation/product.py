"""The algorithm, over the four steps of a back end's Emulator. Both operands are real, and [rows, K]."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.backends.emulator import ALL_ZERO, NOT_FINITE, UNIT, Emulator, Integers, Survey
from finegemm.ops.emulation import guard
from finegemm.ops.emulation.cost import Pieces

# If a product needs more moduli than these, K may be badly scaled, and balancing is worth a try.
USUAL_MODULI = {torch.float32: range(7, 10), torch.float64: range(15, 17)}
_thread = threading.local()


class Operands(NamedTuple):
    a: Integers
    b: Integers
    moduli: int


class Refusal(Exception):  # noqa: N818 (it is no error)
    """Why a product must run natively. Nothing has been written."""


def _read(largest: Tensor) -> list[list[int]]:
    """Waits for the device, which then idles until the next launch. Pinned memory shortens that."""
    if not largest.is_cuda:
        return largest.tolist()
    if not hasattr(_thread, "pinned"):
        with torch.inference_mode(False):
            _thread.pinned = torch.empty_like(largest, device="cpu", pin_memory=True)
    return _thread.pinned.copy_(largest).tolist()


def _guarded(emulator: Emulator, a: Tensor, b: Tensor, balance: Tensor | None, tolerance: float) -> Operands | None:
    balances = balance, None if balance is None else -balance
    largest = torch.full((2, len(Survey._fields)), ALL_ZERO, dtype=torch.int32, device=a.device)
    norms = emulator.survey(a, balances[0], largest[0]), emulator.survey(b, balances[1], largest[1])
    left, right = map(Survey._make, _read(largest))
    if NOT_FINITE in (left.norm, right.norm):
        if balance is None:
            raise Refusal("an operand has Inf or NaN")
        return None
    recipe = guard.recipe_for(left, right, a.shape[1], tolerance)
    return recipe and Operands(
        Integers(a, norms[0], recipe.a_width, balances[0]),
        Integers(b, norms[1], recipe.b_width, balances[1]),
        recipe.moduli,
    )


def _balance(emulator: Emulator, a: Tensor, b: Tensor) -> Tensor:
    """The powers of two that, put on a's columns and taken off b's, make their norms alike."""
    left, right = emulator.survey(a.mT, None), emulator.survey(b.mT, None)
    return ((right - left + UNIT) // (2 * UNIT)).masked_fill_(torch.minimum(left, right) == ALL_ZERO, 0)


def guarded(emulator: Emulator, a: Tensor, b: Tensor, tolerance: float, may_balance: bool) -> Operands:
    """The operands as integers that are wide enough for the tolerance."""
    tries = [_guarded(emulator, a, b, None, tolerance)]
    if may_balance and (tries[0] is None or tries[0].moduli > USUAL_MODULI[a.dtype][-1]):
        tries.append(_guarded(emulator, a, b, _balance(emulator, a, b), tolerance))
    if not any(tries):
        raise Refusal("the operands' magnitudes vary too much")
    return min(filter(None, tries), key=lambda operands: operands.moduli)


def multiply(
    emulator: Emulator,
    operands: Operands,
    pieces: Pieces,
    out: Tensor,
    addend: Tensor | None = None,
    negated: bool = False,
    first_row: Callable[[int], int] = lambda column: 0,
) -> None:
    """out = addend + a @ b.mT, or minus that. It has all its memory before it writes.

    Each piece leaves out the rows above `first_row` of its first column, which never falls as the column grows.
    """
    (a, b, moduli), (m, n), k = operands, out.shape, operands.a.values.shape[1]
    left, right, products = (torch.empty(size, dtype=torch.uint8, device=out.device) for size in pieces.room(k, moduli))
    for row in range(0, m, pieces.rows):
        end = min(row + pieces.rows, m)
        emulator.split(a.piece(row, end), moduli, True, left)
        for column in range(0, n, pieces.columns):
            b_piece, start = b.piece(column, column + pieces.columns), max(first_row(column), row)
            if row == 0 or pieces.columns < n:
                emulator.split(b_piece, moduli, False, right)
            if start >= end:
                break
            emulator.multiply(left, right, moduli, (end - row, b_piece.norms.shape[0], k), products, start - row)
            part = slice(start, end), slice(column, column + pieces.columns)
            added = None if addend is None else addend[part]
            emulator.recombine(products, moduli, a.piece(start, end), b_piece, out[part], added, negated)
