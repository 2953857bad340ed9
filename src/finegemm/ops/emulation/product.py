"""The algorithm, over the steps that a back end supplies. Both operands are real, and [rows, K]."""

from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.backends.emulator import ALL_ZERO, NOT_FINITE, UNIT, Emulator, Integers, Survey
from finegemm.ops.emulation import guard
from finegemm.ops.emulation.cost import Pieces

# With more moduli than these, it is worth a try whether the summed axis is badly scaled.
USUAL_MODULI = {torch.float32: range(7, 10), torch.float64: range(15, 17)}


class Operands(NamedTuple):
    a: Integers
    b: Integers
    moduli: int


class Refusal(Exception):  # noqa: N818 (it is no error)
    """Why a product must run natively. Nothing has been written."""


def _guarded(steps: Emulator, a: Tensor, b: Tensor, balance: Tensor | None, tolerance: float) -> Operands | None:
    balances = balance, None if balance is None else -balance
    tables = steps.survey(a, balances[0]), steps.survey(b, balances[1])
    largest = tables[0].new_empty(2, len(Survey._fields))
    for table, row in zip(tables, largest, strict=True):
        torch.amax(table, 1, out=row)
    norms = tables[0][0], tables[1][0]
    left, right = map(Survey._make, largest.tolist())  # waits for the device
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


def _balance(steps: Emulator, a: Tensor, b: Tensor) -> Tensor:
    """The powers of two that, put on a's columns and taken off b's, make their norms alike."""
    left, right = steps.survey(a.mT, None)[0], steps.survey(b.mT, None)[0]
    return ((right - left + UNIT) // (2 * UNIT)).masked_fill_(torch.minimum(left, right) == ALL_ZERO, 0)


def guarded(steps: Emulator, a: Tensor, b: Tensor, tolerance: float, may_balance: bool) -> Operands:
    """The operands as integers that are wide enough for the tolerance."""
    tries = [_guarded(steps, a, b, None, tolerance)]
    if may_balance and (tries[0] is None or tries[0].moduli > USUAL_MODULI[a.dtype][-1]):
        tries.append(_guarded(steps, a, b, _balance(steps, a, b), tolerance))
    if not any(tries):
        raise Refusal("the operands' magnitudes vary too much")
    return min(filter(None, tries), key=lambda operands: operands.moduli)


def unguarded(steps: Emulator, a: Tensor, b: Tensor, moduli: int) -> Operands:
    """As guard.even_recipe says. The host does not wait."""
    recipe = guard.even_recipe(moduli)
    return Operands(
        Integers(a, steps.survey(a, None)[0], recipe.a_width),
        Integers(b, steps.survey(b, None)[0], recipe.b_width),
        moduli,
    )


def multiply(
    steps: Emulator,
    operands: Operands,
    pieces: Pieces,
    out: Tensor,
    addend: Tensor | None = None,
    negated: bool = False,
) -> None:
    """out = addend + a @ b.mT, or minus that. It has all its memory before it writes."""
    (a, b, moduli), (m, n), k = operands, out.shape, operands.a.values.shape[1]
    left, right, products = (torch.empty(size, dtype=torch.uint8, device=out.device) for size in pieces.room(k, moduli))
    for row in range(0, m, pieces.rows):
        rows = slice(row, row + pieces.rows)
        a_piece = a.piece(rows) if pieces.rows < m else a
        steps.split(a_piece, moduli, True, left)
        for column in range(0, n, pieces.columns):
            columns = slice(column, column + pieces.columns)
            b_piece = b.piece(columns) if pieces.columns < n else b
            if row == 0 or pieces.columns < n:
                steps.split(b_piece, moduli, False, right)
            steps.multiply(left, right, moduli, (len(a_piece.norms), len(b_piece.norms), k), products)
            added = None if addend is None else addend[rows, columns]
            steps.recombine(products, moduli, a_piece, b_piece, out[rows, columns], added, negated)
