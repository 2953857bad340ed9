"""The panel kernels, by torch's own factorizations."""

import math

import torch
from torch import Tensor

from finegemm.backends.panels import Method
from finegemm.base.options import Settings

WIDTH = 256
MAGNITUDE_BYTES = 1 << 28  # of |a| at a time


class PanelKernels:
    def __init__(self, dtype: torch.dtype, device: torch.device, settings: Settings) -> None:
        pass

    def width(self, method: Method, rows: int) -> int:
        return WIDTH

    def lu(self, panel: Tensor, first: int, stop: int, solved: int, pivots: Tensor, order: Tensor) -> None:
        subpanel = panel[first:, first:stop]
        factors, found, _ = torch.linalg.lu_factor_ex(subpanel.nan_to_num(0, math.inf, -math.inf))
        factors.masked_fill_(subpanel.isnan().any(), math.nan)  # on a GPU, torch can turn NaN into a pivot of zero
        pivots[first:stop] = found + (first - 1)
        sources: dict[int, int] = {}
        for row, pivot in enumerate(pivots[first:stop].tolist(), first):
            sources[row], sources[pivot] = sources.get(pivot, pivot), sources.get(row, row)
        targets, origins = torch.tensor([*zip(*sources.items(), strict=True)], device=panel.device)
        panel[targets], order[targets] = panel[origins], order[origins]
        subpanel.copy_(factors)
        self.solve(factors[: stop - first], False, True, panel[first:stop, stop:solved])

    def solve(self, triangle: Tensor, upper: bool, unit: bool, b: Tensor) -> None:
        b.copy_(torch.linalg.solve_triangular(triangle, b, upper=upper, unitriangular=unit))

    def take_rows(self, matrix: Tensor, order: Tensor, count: int) -> Tensor:
        taken = order[:count].long()
        top = matrix[taken]
        matrix[taken] = matrix[order[taken].long()]
        return top

    def product_and_bound(self, a: Tensor, x: Tensor) -> Tensor:
        step, sizes = max(MAGNITUDE_BYTES // (max(a.shape) * a.itemsize), 1), x.abs()
        return torch.cat([a @ x, torch.cat([rows.abs() @ sizes for rows in a.split(step)])], 1)

    def cholesky(self, panel: Tensor, first: int, stop: int) -> None:
        square, below = panel[first:stop, first:stop], panel[stop:, first:stop]
        factor, failed = torch.linalg.cholesky_ex(square)
        factor.diagonal().masked_fill_(torch.arange(1, len(factor) + 1, device=panel.device) == failed, math.nan)
        square.copy_(factor)
        below.copy_(torch.linalg.solve_triangular(factor.mH, below, upper=True, left=False))

    def qr(self, panel: Tensor, first: int, stop: int, v: Tensor, tau: Tensor) -> Tensor | None:
        packed, tau[first:stop] = torch.geqrf(panel[first:, first:stop])
        panel[first:, first:stop] = packed
        v[first:, first:stop].copy_(packed.tril_(-1)).diagonal().fill_(1)
        return None

    def band_eigenvalues(self, band: Tensor) -> Tensor:
        side, count = band.shape
        dense = band.new_zeros(side + count, side, dtype=torch.promote_types(band.dtype, torch.float64))
        dense.as_strided((side, count), (side + 1, side)).copy_(band)
        return torch.linalg.eigvalsh(dense[:side]).sort().values.to(band.dtype.to_real())  # cuSOLVER's may be unsorted
