"""An estimate of where a Hermitian matrix's eigenvalues lie, by stochastic Lanczos quadrature."""

from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.linalg.algebra import Algebra
from finegemm.linalg.spread import Spread

PROBES = 8  # random vectors, which one pass over the matrix serves together
MARGIN = 0.02  # of the spectrum's width, by which Lanczos may fall short of either end


class Density(NamedTuple):
    """Ritz values in rising order, and the share of the eigenvalues that each stands for. In FP64, on the host."""

    nodes: Tensor
    weights: Tensor

    @property
    def bounds(self) -> tuple[float, float]:
        low, high = self.nodes[[0, -1]].tolist()
        return low - MARGIN * (high - low), high + MARGIN * (high - low)

    def share_below(self, points: Tensor) -> Tensor:
        return torch.nn.functional.pad(self.weights.cumsum(0), (1, 0))[torch.searchsorted(self.nodes, points)]

    def quantile(self, share: float) -> float:
        """The node with that share of the eigenvalues below it."""
        return self.nodes[torch.searchsorted(self.weights.cumsum(0), share)].item()


def density_of(algebra: Algebra, matrix: Spread, steps: int) -> Density:
    """Lanczos needs no reorthogonalization here: the copies of a Ritz value share its weight."""
    team, v = algebra.team, algebra.probes(matrix.rows, PROBES)
    v /= torch.linalg.vector_norm(v, dim=0)
    behind, coefficients = torch.zeros_like(v), []
    for _ in range(steps):
        w = team.joined(matrix.cyclic, {p: share.mH @ v.to(share.device) for p, share in matrix.shares.items()})
        alpha = torch.linalg.vecdot(v, w.sub_(behind), dim=0).real
        beta = torch.linalg.vector_norm(w.sub_(v * alpha), dim=0)
        behind, v = v * beta, torch.where(beta > 0, w / beta, v)  # after a breakdown, more nodes of no weight
        coefficients += [alpha, beta]
    alphas, betas = torch.stack(coefficients, 1).to("cpu", torch.float64).view(PROBES, steps, 2).unbind(2)
    nodes, vectors = torch.linalg.eigh(alphas.diag_embed() + betas[:, :-1].diag_embed(-1))
    nodes, order = nodes.flatten().sort(stable=True)
    return Density(*team.agreed(torch.stack([nodes, vectors[:, 0].flatten()[order].square() / PROBES])).cpu())
