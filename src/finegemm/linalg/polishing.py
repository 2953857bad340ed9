"""One step of iterative refinement for A = U S V^H, after Ogita and Aishima. For eigenvectors, U is V.

Our methods spread their rounding over all entries. That shows in LAPACK's ratio where a few entries or vectors carry
the norm, as in a sparse or graded matrix, and at small sizes. The step is taken only if that ratio is estimated high.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from finegemm.linalg import config
from finegemm.linalg.algebra import Algebra, add, scale
from finegemm.linalg.spread import Spread
from finegemm.linalg.system import System

PROBES = 16


def _is_accurate(algebra: Algebra, a: Spread, u: Spread, values: Tensor, v: Spread) -> bool:
    """Random vectors point to the worst columns of A - U S V^H, and those are measured."""
    team, settings = algebra.team, algebra.job.settings

    def error_times(x: Tensor, adjoint: bool) -> Tensor:
        left, right = (v, u) if adjoint else (u, v)
        scaled = System(team, right, True, settings).times(x) * values.to(x.device)[:, None]
        return System(team, a, adjoint, settings).times(x) - System(team, left, False, settings).times(scaled)

    x = algebra.probes(a.rows, PROBES)
    worst = team.agreed(torch.linalg.vector_norm(error_times(x, True), dim=1).topk(PROBES).indices)
    error = team.agreed(error_times(x.zero_().scatter_(0, worst[None], 1), False).abs().sum(0).max())
    return error.item() <= config.POLISHED_RATIO * a.rows * torch.finfo(a.dtype).eps * algebra.norms(a, 1).max().item()


def _by_blocks(matrix: Spread, values: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Blocks of its columns, with the values of their rows and of their columns."""
    for span in matrix.cyclic.spans():
        if span.owner in matrix.shares:
            here = values.to((view := matrix.view(span)).device)
            yield view, here[:, None], here[span.first : span.end]


def _weighted(pairs: Spread, values: Tensor, by_rows: bool) -> Spread:
    """In place. Entries (i, j) and (j, i) share a weight of 2, as the values of their columns, or rows, compare.

    So of two vectors, the one that carries more of A follows only its own residual, and the other turns away from it.
    Sums of like terms round with a bias, which the first would otherwise pass on to the fit.
    """
    for view, rows, columns in _by_blocks(pairs, values.abs() + torch.finfo(values.dtype).tiny):
        view.mul_(2 * (rows if by_rows else columns) / (rows + columns))
    return pairs


def _residual(algebra: Algebra, a: Spread, u: Spread, values: Tensor, v: Spread) -> Spread:
    """U^H (A V - U S), weighted."""
    image = algebra.times(a, v)
    for part, share in image.shares.items():
        share.addcmul_(u.shares[part], values[u.cyclic.owned(part, values.device)].to(share.device), value=-1)
    return _weighted(algebra.inner(u, image), values, by_rows=False)


def _to_angles(couplings: Spread, values: Tensor, sign: int) -> None:
    """Divides entry (i, j) by s_j + sign s_i. A pair whose angle would be too large for one step is not turned."""
    most = torch.finfo(values.dtype).eps ** 0.25 / couplings.rows**0.5
    for view, rows, columns in _by_blocks(couplings, values):
        view.div_(columns + sign * rows)
        view.masked_fill_(~(view.abs() < most), 0)


def _with_largest_fitted(algebra: Algebra, a: Spread, u: Spread, values: Tensor, v: Spread) -> Tensor:
    """A sum of like terms rounds with a bias, as A v does for a dominant v. Here its term first cancels in A itself."""
    largest = values.abs().topk(PROBES).indices
    left, right = (algebra.columns([basis], largest) for basis in (u, v))
    scaled = algebra.adjoint(right).map(lambda share: share * values[largest, None].to(share.device))
    excess = add(algebra.times(left, scaled), a, -1)
    return values.index_add(
        0, largest, algebra.diagonal(algebra.inner(left, algebra.times(excess, right))).real, alpha=-1
    )


def _defect(algebra: Algebra, basis: Spread) -> Spread:
    """I - B^H B. Sums of like terms round with a bias, so B is split, for a while, into leading digits and the rest.

    The products of those digits add up exactly, and the others are too small for their rounding to matter.
    """
    rounder = 1.5 * torch.finfo(basis.dtype).eps ** -0.5 * (1 + 1j if basis.dtype.is_complex else 1)
    rest = add(basis.map(lambda share: (share + rounder).sub_(rounder).neg_()), basis)
    leading, defect = add(basis, rest, -1), algebra.identity(basis.rows, basis.rows)
    algebra.subtract_lower_inner(defect, leading, leading)
    algebra.subtract_lower_inner(defect, rest, leading)
    algebra.subtract_lower_inner(defect, add(leading, rest), rest)
    algebra.mirror(defect)
    return defect


def polish(algebra: Algebra, a: Spread, u: Spread, values: Tensor, v: Spread) -> Tensor:
    """Changes U and V in place, and gives the values, on the host. They may have any sign and order."""
    if _is_accurate(algebra, a, u, values, v):
        return values
    algebra.job.route += ", refined"
    common, opposite = _residual(algebra, a, u, values, v), None
    if u is not v:  # the mean of both sides' residuals is, to first order, that of orthonormal bases
        scale(add(common, algebra.adjoint(_residual(algebra, algebra.adjoint(a), v, values, u))), 0.5)
        opposite = common.map(torch.clone)
    algebra.symmetrize(common)  # the Hermitian part turns U and V alike, and the rest turns them apart
    better = values + algebra.diagonal(common).real
    if opposite:
        _to_angles(add(opposite, common, -1), values, 1)
    _to_angles(common, values, -1)
    if opposite:
        add(u, algebra.times(u, add(common.map(torch.clone), opposite)))
        add(common, opposite, -1)
    add(v, algebra.times(v, common))
    del common, opposite
    for basis in (v,) if u is v else (u, v):  # a Newton-Schulz step
        add(basis, algebra.times(basis, _weighted(_defect(algebra, basis), values, by_rows=True)), 0.5)
    return _with_largest_fitted(algebra, a, u, better, v)
