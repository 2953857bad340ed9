"""Solves and products with triangles on one device. They recurse on halves, so most of the work is in large products.

Each works in place on its last argument, whose rows are contiguous.
"""

import torch
from torch import Tensor

from finegemm.linalg import config
from finegemm.linalg.updates import Updates


def _is_leaf(triangle: Tensor) -> bool:
    return len(triangle) <= config.LEAF_TRIANGLE


def subtract_times_triangle(updates: Updates, a: Tensor, triangle: Tensor, upper: bool, out: Tensor) -> None:
    """out -= a @ triangle, whose other half holds zeros. They would double the work, and the guard refuses them."""
    if _is_leaf(triangle):
        out.addmm_(a, triangle, alpha=-1)
        return
    first, second = config.halves(len(triangle), upper)
    updates.subtract(out[:, first], a[:, second], triangle[second, first])
    for half in first, second:
        subtract_times_triangle(updates, a[:, half], triangle[half, half], upper, out[:, half])


def subtract_lower_part(updates: Updates, a: Tensor, b: Tensor, out: Tensor) -> None:
    """out -= a @ b, in about half the time. Above the diagonal it may get anything."""
    updates.subtract_below(out, a, b, lambda column: column, config.STAIR)


def subtract_gram(updates: Updates, lower: Tensor, out: Tensor) -> None:
    """As `subtract_lower_part` with lower.mH @ lower, which has zeros above its diagonal, in a third of the work."""
    if _is_leaf(lower):
        out.addmm_(lower.mH, lower, alpha=-1)
        return
    first, second = config.halves(len(lower))
    below, right = lower[second, first], out[first, second].copy_(out[second, first].mH)
    subtract_times_triangle(updates, below.mH, lower[second, second], False, right)
    out[second, first] = right.mH
    subtract_lower_part(updates, below.mH, below, out[first, first])
    for half in first, second:
        subtract_gram(updates, lower[half, half], out[half, half])


def solve_for_triangle(updates: Updates, triangle: Tensor, upper: bool, unit: bool, b: Tensor) -> None:
    """As `Updates.solve`, where b is such a triangle too, with zeros in its other half, in a third of the work."""
    if _is_leaf(triangle):
        updates.solve(triangle, upper, unit, b)
        return
    first, second = config.halves(len(b), upper)
    solve_for_triangle(updates, triangle[first, first], upper, unit, b[first, first])
    subtract_times_triangle(updates, triangle[second, first], b[first, first], upper, b[second, first])
    updates.solve(triangle[second, second], upper, unit, b[second, first])
    solve_for_triangle(updates, triangle[second, second], upper, unit, b[second, second])


def solve_lower_part(updates: Updates, upper: Tensor, b: Tensor) -> None:
    """As `Updates.solve`, in a third of the work, for the solution's lower triangle. Above it b may get anything."""
    if _is_leaf(upper):
        updates.solve(upper, True, False, b)
        return
    first, second = config.halves(len(b))
    solve_lower_part(updates, upper[second, second], b[second, second])
    updates.solve(upper[second, second], True, False, b[second, first])
    subtract_lower_part(updates, upper[first, second], b[second, first], b[first, first])
    solve_lower_part(updates, upper[first, first], b[first, first])


def cholesky_backward(updates: Updates, lower: Tensor, gradient: Tensor) -> None:
    """From the factor's gradient, whose lower triangle is read, to the real matrix's.

    It undoes the factorization's steps in turn: L11 = chol(A11), L21 = A21 L11^-H, and L22 = chol(A22 - L21 L21^H).
    That takes 2/3 n^3 flops, where the closed formula at the leaves takes 4 n^3.
    """
    if _is_leaf(lower):
        middle = (lower.mH @ gradient.tril()).tril_()
        gradient.copy_(middle + middle.tril(-1).mH).div_(2)
        updates.solve(lower.mH, True, False, gradient)
        gradient.copy_(torch.linalg.solve_triangular(lower, gradient, upper=False, left=False))
        return
    first, second = config.halves(len(lower))
    below, right, factor_below = gradient[second, first], gradient[first, second], lower[second, first]
    cholesky_backward(updates, lower[second, second], gradient[second, second])
    updates.subtract(below.div_(2), gradient[second, second], factor_below)
    updates.solve(lower[first, first].mH, True, False, right.copy_(below.mH))
    below.copy_(right.mH)
    subtract_lower_part(updates, right, factor_below, gradient[first, first].div_(2))
    cholesky_backward(updates, lower[first, first], gradient[first, first].mul_(2))
