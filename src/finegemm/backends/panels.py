"""The panel kernels: the steps of linalg/ that go column by column, which a back end supplies.

A panel is row-major, and at least as high as wide. A subpanel is its columns first:stop from row `first` down, which
one kernel factors. All updates from the left have been applied to it.
"""

from typing import Literal, Protocol

from torch import Tensor

Method = Literal["lu", "cholesky", "qr"]
BANDWIDTH = 64  # diagonals below the main one, of a band whose eigenvalues are wanted
NEGLIGIBLE = 2.0**-80  # beside a norm near 1, even when there is one such term for each row


class PanelKernels(Protocol):
    """For one dtype and device. One object factors one subpanel at a time, so it serves a single stream."""

    def width(self, method: Method, rows: int) -> int:
        """The most columns that a subpanel of such a panel may have; 0 if the panel is too high."""

    def lu(self, panel: Tensor, first: int, stop: int, solved: int, pivots: Tensor, order: Tensor) -> None:
        """Factors a subpanel with partial pivoting, and swaps the rows of the whole panel and the entries of `order`.

        It also gives the columns stop:solved their rows of U. The int32 pivots count from the panel's top, and from 0.
        """

    def take_rows(self, matrix: Tensor, order: Tensor, count: int) -> Tensor:
        """matrix[order[:count]]. Each row below those becomes matrix[order[i]]. `order` comes from `count` pivots."""

    def solve(self, triangle: Tensor, upper: bool, unit: bool, b: Tensor) -> None:
        """In place, in any strides, and for a triangle of a few hundred rows. Several streams may call it at once."""

    def product_and_bound(self, a: Tensor, x: Tensor) -> Tensor:
        """a @ x, and right of it |a| @ |x|. They may have any strides, and x has a few columns."""

    def cholesky(self, panel: Tensor, first: int, stop: int) -> None:
        """Reads nothing above the diagonal, and may write there. The first pivot that is not positive becomes NaN."""

    def qr(self, panel: Tensor, first: int, stop: int, v: Tensor, tau: Tensor) -> Tensor | None:
        """As geqrf. The same part of `v` gets the reflectors with their ones and zeros. It may return their T."""

    def band_eigenvalues(self, band: Tensor) -> Tensor:
        """In rising order, of the Hermitian matrix whose entry (j + d, j) is band[j, d], for d up to BANDWIDTH.

        The matrix is not empty, its norm is not far from 1, and `band` has zeros where it reaches past the last row.
        """

    def chase_bulges(self, band: Tensor, reflectors: Tensor) -> Tensor:
        """From such a band to the two columns of a tridiagonal one, in double precision as `reflectors` are.

        Step k of sweep s turns B into H^H B H, where H = I - tau v v^H acts on BANDWIDTH rows from s + 1 + k BANDWIDTH.
        Row s of `reflectors` gets its steps' v side by side, each with tau in place of its first entry, which is 1.
        """

    def secular_roots(self, poles: Tensor, weights: Tensor) -> Tensor:
        """Of 1 + sum(weights / (poles - x)), for each row of sorted poles and positive weights, in FP64.

        Pole i counts as i NEGLIGIBLE higher than it is given, in exact arithmetic, so no two coincide.
        Root j is given as its offset from the nearer pole: from pole j if that is positive, and else from the next.
        """
