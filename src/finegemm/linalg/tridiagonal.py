"""The eigenvectors of a real symmetric tridiagonal matrix, by Cuppen's divide and conquer. Each level is one batch.

Nothing is deflated. Instead the poles and weights change by far less than a rounding, so that none coincide or vanish.
As Gu and Eisenstat showed, the vectors are orthogonal if they come from the weights that fit the computed roots.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from finegemm.backends.panels import NEGLIGIBLE
from finegemm.base.integers import ceil_div
from finegemm.linalg.updates import Updates

LARGEST_LEAF = 32
TEMPORARIES = 16  # of the matrix's type, that a few columns of a merge may take


def _merge(updates: Updates, values: Tensor, vectors: Tensor, couplings: Tensor) -> tuple[Tensor, Tensor]:
    """Of each two neighbouring problems."""
    count, side = len(couplings), 2 * values.shape[1]
    values, halves = values.reshape(count, side), vectors.unflatten(0, (count, 2))
    z = torch.cat([halves[:, 0, -1], halves[:, 1, 0]], 1).double()
    (poles, order), numbers = values.sort(stable=True), torch.arange(side, device=z.device).expand(count, side)
    weights = couplings[:, None].clamp(min=NEGLIGIBLE) * z.square().clamp(min=NEGLIGIBLE**2)
    offsets = updates.kernels.secular_roots(poles, weights.gather(1, order))
    origins, ranks = numbers + (offsets < 0), order.argsort().double()

    def from_each_value(to: Tensor) -> Tensor:
        """To those poles."""
        distances = poles.gather(1, to)[:, None] - values[..., None]
        return distances.add_(to.double()[:, None] - ranks[..., None], alpha=NEGLIGIBLE)

    def to_roots(some: slice) -> Tensor:
        return from_each_value(origins[:, some]).add_(offsets[:, None, some])

    width = updates.columns_at_a_time(TEMPORARIES * count * side)
    pieces, weights = [slice(first, first + width) for first in range(0, side, width)], torch.ones_like(z)
    for some in pieces:
        to_poles = from_each_value(numbers[:, some])
        weights *= to_roots(some).div_(to_poles.masked_fill_(to_poles == 0, 1)).prod(2)
    z, merged = weights.sqrt().copysign(z), halves.new_empty(count, 2, side // 2, side)
    for some in pieces:
        mixtures = z[..., None] / to_roots(some)
        mixtures /= mixtures.square().sum(1, keepdim=True).sqrt()
        merged[..., some] = halves @ mixtures.to(halves.dtype).unflatten(1, (2, -1))
    return poles.gather(1, origins) + offsets, merged.flatten(1, 2)


def eigenpairs(updates: Updates, diagonal: Tensor, beside: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values in FP64, as the diagonals are, and the vectors in `dtype`.

    beside[i] couples rows i and i + 1. None is negative, the last is 0, and the matrix's norm is not far from 1.
    """
    side, leaves = len(diagonal), 1 << ((len(diagonal) - 1) // LARGEST_LEAF).bit_length()
    spare = leaves * ceil_div(side, leaves) - side  # rows that are coupled to nothing, and have the largest values
    above_all = 1.01 * (diagonal.abs().max() + 2 * beside.max())
    diagonal = torch.cat([diagonal, above_all.expand(spare)]).view(leaves, -1)
    beside = pad(beside, (0, spare)).view(leaves, -1)
    couplings = beside[:, -1]
    diagonal[:, -1] -= couplings
    diagonal[:, 0] -= couplings.roll(1)
    values, vectors = torch.linalg.eigh(diagonal.diag_embed() + beside[:, :-1].diag_embed(-1))
    vectors = vectors.to(dtype)
    while len(values) > 1:
        values, vectors = _merge(updates, values, vectors, couplings[::2])
        couplings = couplings[1::2]
    return values[0, :side], vectors[0, :side, :side]
