"""Hermitian eigenproblems on several parts, by spectral divide and conquer with torch's solver at the leaves.

A split needs no gap in the spectrum, and so no converged sign function:

1. Two Halley steps on A - shift give a filter that is 0 well below the shift, and near 1 above it.
2. The filter's range gives the `upper` basis. Its complement, `lower`, holds every eigenvector from well below the
   shift, and mixtures of those near it.
3. The problem on `lower` is solved. Ritz vectors that A does not couple to `upper` are eigenvectors, and are deflated.
4. The others join `upper`, whose problem is solved in turn.

Only unitary transformations touch A, and each dropped coupling is measured. So a bad estimate costs time, not accuracy.
"""

import math

import torch
from torch import Tensor

from finegemm.linalg import config, polar
from finegemm.linalg.algebra import Algebra, scale
from finegemm.linalg.density import Density, density_of
from finegemm.linalg.spread import Spread

MOST_ZOOMS = 24  # these part any two eigenvalues that FP64 can tell apart
SHIFTS = 0.6  # of the spectrum's radius: beyond that, a zoom does not keep the eigenvalues in order
NEARLY_SIGN = 1e-3  # from where squaring the filter is cheaper than a Halley step
UNDERSAMPLING = 0.98  # a basis for all of the filter's range would be badly conditioned
LEAST_PROGRESS = 1 / 8  # a subproblem that is not smaller by this share is a leaf
ONE_LEAF = "one leaf"  # the route of a problem that torch solves whole

Pairs = tuple[Tensor, Spread]  # the eigenvalues, on the host and in any order, and the eigenvectors


def _radius(density: Density, shift: Tensor) -> Tensor:
    low, high = density.bounds
    return torch.maximum(high - shift, shift - low)


def _best_shift(density: Density, limit: float) -> tuple[float, float]:
    """And the work of its two subproblems, as a share of the whole's. Both get the eigenvalues just below it."""
    shifts = torch.linspace(*density.bounds, 512, dtype=torch.float64, device="cpu").clamp(-limit, limit)
    lower = density.share_below(shifts)
    upper = 1 - density.share_below(shifts - config.FILTER_REACH * _radius(density, shifts))
    work = lower**3 + upper**3
    best = (work == work.min()).nonzero()[:, 0]
    return shifts[best[len(best) // 2]].item(), work.min().item()


def widened(leaf: Tensor) -> Tensor:
    """On a GPU, torch solves small problems in FP32 by Jacobi's method, which rounds several times as much."""
    return leaf.to(torch.promote_types(leaf.dtype, torch.float64)) if len(leaf) <= config.LARGEST_JACOBI else leaf


class Eigensolver:
    """For a matrix whose largest entry is near 1."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self._norm = 0.0  # of the whole matrix, estimated
        self._splits, self._largest_leaf = 0, 0

    @property
    def route(self) -> str:
        if not self._splits:
            return ONE_LEAF
        return f"{self._splits} split{'s' * (self._splits > 1)}, leaves of up to {self._largest_leaf}"

    def solve(self, a: Spread) -> Pairs:
        return self._pairs(a, self._algebra.team.size > 1)

    def _subproblem(self, a: Spread, whole: int) -> Pairs:
        return self._pairs(a, config.LARGEST_LEAF < a.rows <= (1 - LEAST_PROGRESS) * whole)

    def _leaf(self, a: Spread) -> Pairs:
        algebra, self._largest_leaf = self._algebra, max(self._largest_leaf, a.rows)
        values, found = torch.linalg.eigh(widened(algebra.gathered(a)))
        return algebra.team.agreed(values.to(a.dtype.to_real())).cpu(), algebra.scattered(found.to(a.dtype))

    def _pairs(self, a: Spread, splits: bool) -> Pairs:
        algebra, side = self._algebra, a.rows
        if not (splits and side >= config.SMALLEST_SPLIT and (bases := self._bases(a))):
            return self._leaf(a)
        self._splits += 1
        upper, lower = bases
        image = algebra.inner(a, lower)
        coupling, block = algebra.inner(upper, image), algebra.hermitian_inner(lower, image)
        del bases, image
        values, ritz = self._subproblem(block, side)
        deflates = self._are_negligible(algebra.norms(algebra.times(coupling, ritz)), side)
        done, left = (mask.nonzero()[:, 0] for mask in (deflates, ~deflates))
        mixtures = algebra.times(lower, algebra.columns([ritz], left))
        found = algebra.times(lower, algebra.columns([ritz], done))
        upper = algebra.side_by_side(mixtures, upper)
        del coupling, block, ritz, lower, mixtures

        more, ritz = self._subproblem(algebra.hermitian_inner(upper, algebra.inner(a, upper)), side)
        return torch.cat([values[done], more]), algebra.side_by_side(found, algebra.times(upper, ritz))

    def _are_negligible(self, couplings: Tensor, side: int) -> Tensor:
        """Most Ritz vectors are eigenvectors, so the median coupling shows how much rounding has left."""
        ulp = torch.finfo(couplings.dtype).eps * self._norm
        return couplings <= (3 * couplings.median()).clamp(ulp, config.COUPLING * math.sqrt(side) * ulp)

    def _halley_step(self, x: Spread, least: float) -> float:
        return polar.halley_step(self._algebra, x, self._algebra.hermitian_inner(x, x), least, hermitian=True)

    def _centred(self, a: Spread) -> Spread | None:
        """A rising function of A in [-1, 1], which has about as many eigenvalues on each side of 0, and few near it.

        Where A's are too close together for that, Halley steps zoom in on them. None if those do not part them.
        """
        algebra, x = self._algebra, a.map(torch.clone)
        mean = algebra.diagonal(a).real.mean().item()
        algebra.add_to_diagonal(x, -mean)  # or rounding would hide a narrow spectrum from Lanczos
        for zooms in range(MOST_ZOOMS):
            density = density_of(algebra, x, config.LANCZOS_STEPS)
            self._norm = self._norm or max(abs(mean + bound) for bound in density.bounds)
            limit = SHIFTS * max(map(abs, density.bounds)) if zooms else math.inf
            shift, work = _best_shift(density, limit)
            if work > config.MOST_WORK:
                shift = min(max(density.quantile(0.5), -limit), limit)
            radius = _radius(density, torch.tensor(shift, dtype=torch.float64, device="cpu")).item()
            algebra.add_to_diagonal(x, -shift)
            scale(x, 1 / max(radius, torch.finfo(a.dtype).eps ** 2))
            if work <= config.MOST_WORK:
                return x
            if not zooms:
                polar.perturb(algebra, x)
                algebra.mirror(x)
            self._halley_step(x, config.REPEATED_REACH)
        return None

    def _filter(self, a: Spread) -> Spread | None:
        """Below the shift and the band next to it, its square is within rounding of 0."""
        algebra, least = self._algebra, config.FILTER_REACH
        if not (x := self._centred(a)):
            return None
        while 1 - least > NEARLY_SIGN:
            least = self._halley_step(x, least)
        algebra.add_to_diagonal(x, (1 + least) / 2)
        scale(x, 2 / (3 + least))
        leak = (1 - least) / (3 + least)
        while leak**2 > torch.finfo(a.dtype).eps / 8:
            x, leak = algebra.hermitian_inner(x, x), leak**2
        return x

    def _orthonormal(self, columns: Spread) -> Spread:
        """Roughly, by Cholesky QR. The shift keeps that from breaking down."""
        algebra = self._algebra
        gram = algebra.hermitian_inner(columns, columns)
        algebra.add_to_diagonal(gram, 4 * columns.rows**1.5 * torch.finfo(columns.dtype).eps)
        algebra.cholesky(gram)
        rows = algebra.adjoint(columns).map(lambda share: share.clone(memory_format=torch.contiguous_format))
        algebra.substitute(gram, rows)
        return algebra.adjoint(rows)

    def _bases(self, a: Spread) -> tuple[Spread, Spread] | None:
        """`upper` and `lower`, by two steps of subspace iteration with the filter."""
        algebra, side = self._algebra, a.rows
        if not (sieve := self._filter(a)):
            return None
        rank = UNDERSAMPLING * algebra.diagonal(sieve).real.sum().item() - 1
        if not LEAST_PROGRESS * side <= rank <= (1 - LEAST_PROGRESS) * side:
            return None
        count = int(rank)
        packed = algebra.inner(sieve, self._orthonormal(algebra.inner(sieve, algebra.random(side, count))))
        del sieve
        q, numbers = algebra.q_of(packed, algebra.geqrf(packed), side), torch.arange(side, device="cpu")
        return algebra.columns([q], numbers[:count]), algebra.columns([q], numbers[count:])
