"""The polar decomposition, by the dynamically weighted Halley iteration (QDWH) in its Cholesky form.

That form is stable only for moderate weights, which is why QDWH starts with QR steps. Here the weights are capped
instead: each step then lifts the small singular values 7-fold, for under half of a QR step's flops.
"""

import math

import torch

from finegemm.linalg import config
from finegemm.linalg.algebra import Algebra, add, scale, together
from finegemm.linalg.density import density_of
from finegemm.linalg.spread import Spread

MOST_STEPS = 60  # a singular matrix takes about 30 in FP64
NEARLY_UNITARY = 0.05  # |X X^H - I|, in the Frobenius norm, from which Newton-Schulz steps take over


def _weights(least: float) -> tuple[float, float, float]:
    """Of x (a + b x^2) / (1 + c x^2), the best such function for bringing [least, 1] to 1."""
    square = least**2
    d = (4 * (1 - square) / square**2) ** (1 / 3)
    a = math.sqrt(1 + d) + math.sqrt(2 - d + 2 * (2 - square) / (square * math.sqrt(1 + d)))
    b = (a - 1) ** 2 / 4
    return a, b, a + b - 1


def halley_step(algebra: Algebra, x: Spread, gram: Spread, least: float, hermitian: bool = False) -> float:
    """In place, and it overwrites gram = x @ x.mH. Singular values in [least, 1] end between the result and 1."""
    a, b, c = _weights(least)
    algebra.add_to_diagonal(gram, 1 / c)
    algebra.cholesky(gram)
    solved = x.map(torch.clone)
    algebra.substitute(gram, solved)
    if hermitian:
        algebra.substitute_to_hermitian(gram, solved)
    else:
        algebra.substitute(gram, solved, adjoint=True)
    for share, term in together(x, solved):
        share.mul_(b / c).add_(term, alpha=(a - b / c) / c)
    return least * (a + b * least**2) / (1 + c * least**2)


def perturb(algebra: Algebra, x: Spread) -> None:
    """By as much as rounding would, for a norm near 1. No step could part equal eigenvalues, or lift a zero."""
    add(x, algebra.random(x.rows, x.rows), torch.finfo(x.dtype).eps / 2 / math.sqrt(x.rows))


def _distance_from_identity(algebra: Algebra, gram: Spread) -> float:
    algebra.add_to_diagonal(difference := gram.map(torch.clone), -1)
    return algebra.norms(difference).norm().item()


def to_polar_factor(algebra: Algebra, x: Spread) -> int | None:
    """Turns a square matrix into a unitary U for which U^H x is positive semidefinite.

    Gives the number of steps, or None if they did not converge.
    """
    last = math.sqrt(torch.finfo(x.dtype).eps) * x.rows**0.25  # one more step squares it
    for step in range(1, MOST_STEPS + 1):
        gram = algebra.hermitian_inner(*[algebra.adjoint(x)] * 2)
        distance = _distance_from_identity(algebra, gram)
        if not math.isfinite(distance):
            break
        if distance <= NEARLY_UNITARY:
            algebra.add_to_diagonal(gram, -1)
            add(x, algebra.inner(gram, x), -0.5)
            if distance <= last:
                return step
            continue
        low, high = density_of(algebra, gram, config.POLAR_LANCZOS_STEPS).bounds
        high = high or 1.0
        scale(x, high**-0.5)
        scale(gram, 1 / high)
        halley_step(algebra, x, gram, math.sqrt(min(max(low / high, config.REPEATED_REACH**2), 1)))
        if step == 1:
            perturb(algebra, x)
    return None
