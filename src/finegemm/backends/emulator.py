"""The four steps that a back end supplies for emulated FP32 and FP64 products. ops/emulation/ does the rest.

Both operands are [rows, K], in any strides, and no size is 0. Logarithms have base 2 and count in 1/UNIT.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from finegemm.base.integers import round_up

UNIT = 1 << 16
ALL_ZERO, NOT_FINITE = -(1 << 29), 1 << 29  # the norms of such rows
WIDEST = 94 * UNIT  # the most bits of any operand's integers
PRECISIONS = {torch.float32: 24, torch.float64: 53}


class Survey(NamedTuple):
    """Upper bounds for one row x, whose magnitudes are at most some `top`. For a row of zeros all but `norm` are 0."""

    norm: int  # log of x's 2-norm
    zeros: int  # their number
    exact: int  # norm, less the log of the lowest bit that is set anywhere in x
    sag: int  # the sum of log(top / |x|) over the nonzeros, divided by K
    two_norm: int  # log(2-norm / top) + sag
    one_norm: int  # log(1-norm / top) + sag


class Integers(NamedTuple):
    """An operand as integers: values * 2^(shift + balance), rounded to nearest even.

    A row's shift is (width - norm) // UNIT, so that the integers' 2-norm is about 2^width at most.
    """

    values: Tensor
    norms: Tensor  # int32, contiguous, one for each row
    width: int
    balance: Tensor | None = None  # int32, contiguous, one for each column

    def piece(self, first: int, end: int) -> "Integers":
        """Of its rows."""
        if first == 0 and end >= self.norms.shape[0]:
            return self
        return Integers(self.values[first:end], self.norms[first:end], self.width, self.balance)


def residue_bytes(count: int, rows: int, columns: int) -> int:
    """The room for a matrix's residues. Their order is the back end's own affair."""
    return count * rows * round_up(columns, 128)


class Emulator(Protocol):
    """Residues lie in flat uint8 tensors. `count` is the number of moduli."""

    def survey(self, values: Tensor, balance: Tensor | None, largest: Tensor | None = None) -> Tensor:
        """The norm of each row of values * 2^balance, in int32.

        `largest` has an int32 for each field of Survey, which is raised to the largest of any row.
        """

    def split(self, operand: Integers, count: int, inverted: bool, residues: Tensor) -> None:
        """Writes the integers' residues. If `inverted`, they are first multiplied by moduli.inverses."""

    def multiply(
        self, a: Tensor, b: Tensor, count: int, shape: tuple[int, int, int], products: Tensor, skipped: int = 0
    ) -> None:
        """Writes the residues of a[skipped:] @ b.mT, of which exactly one is inverted. `shape` is M, N, K."""

    def recombine(
        self, products: Tensor, count: int, a: Integers, b: Integers, out: Tensor, addend: Tensor | None, negated: bool
    ) -> None:
        """Recovers each integer, undoes the shifts, rounds to nearest even, perhaps negates, and then adds `addend`.

        The integers are within 0.495 periods of zero. A row or column that is NOT_FINITE becomes NaN. `addend` has
        the shape of `out`, and may be `out` itself.
        """
