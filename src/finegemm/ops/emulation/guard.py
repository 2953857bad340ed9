"""The guard: from the operands' surveys to the number of moduli that keeps each entry within the error bound."""

import bisect
import math
from typing import NamedTuple

from finegemm.backends.emulator import UNIT, WIDEST, Survey
from finegemm.base.moduli import MOST_MODULI, period

# The sum of both widths that each count of moduli holds. Rounding lengthens an operand by at most 2^-9 of that.
CAPACITIES = [math.floor(math.log2(0.49 * period(count)) * UNIT) for count in range(1, MOST_MODULI + 1)]


class Recipe(NamedTuple):
    moduli: int
    a_width: int
    b_width: int


def _needed_width(own: Survey, other: Survey, k: int, tolerance: float) -> int:
    """Either no bit is lost, or rounding this operand takes at most 0.49 of the tolerance.

    At least `terms` of each entry's K terms are nonzero. A mean is at least the geometric mean, so |A||B| is at least
    terms * g(a) * g(b), where log g = log top - sag * k / terms. Rounding costs half a step times b's 1-norm.
    """
    terms = k - own.zeros - other.zeros
    if terms <= 0:
        return own.exact
    spread = own.two_norm + other.one_norm + (own.sag + other.sag) * (k / terms - 1)
    rounding = spread + (1 - math.log2(0.98 * tolerance * terms)) * UNIT  # 1: a shift is rounded down to whole bits
    return min(own.exact, math.ceil(max(rounding, (math.log2(k) / 2 + 8) * UNIT)))


def recipe_for(a: Survey, b: Survey, k: int, tolerance: float) -> Recipe | None:
    """Before its one rounding, each entry is then within tolerance * |A||B|. The surveys are the rows' maxima."""
    a_width, b_width = _needed_width(a, b, k, tolerance), _needed_width(b, a, k, tolerance)
    index = bisect.bisect_left(CAPACITIES, a_width + b_width)
    if index == MOST_MODULI or max(a_width, b_width) > WIDEST:
        return None
    spare = CAPACITIES[index] - a_width - b_width
    a_use, b_use = min(a.exact, WIDEST) - a_width, min(b.exact, WIDEST) - b_width

    def share(use: int, others_use: int) -> int:
        """Half of the spare bits, and any that the other operand has no use for."""
        return min(max(spare // 2, spare - others_use), use)

    return Recipe(index + 1, a_width + share(a_use, b_use), b_width + share(b_use, a_use))
