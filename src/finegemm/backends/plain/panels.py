"""The panel kernels, by torch's own factorizations."""

import math

import torch
from torch import Tensor

from finegemm.backends.panels import BANDWIDTH, NEGLIGIBLE, Method
from finegemm.base.options import Settings

WIDTH = 256
MAGNITUDE_BYTES = 1 << 28  # of |a| at a time


def _lower_triangle(band: Tensor) -> Tensor:
    side, count = band.shape
    dense = band.new_zeros(side + count, side, dtype=torch.promote_types(band.dtype, torch.float64))
    dense.as_strided((side, count), (side + 1, side)).copy_(band)
    return dense[:side]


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
        values = torch.linalg.eigvalsh(_lower_triangle(band))
        return values.sort().values.to(band.dtype.to_real())  # cuSOLVER's may be unsorted

    def chase_bulges(self, band: Tensor, reflectors: Tensor) -> Tensor:
        a = (lower := _lower_triangle(band)) + lower.tril(-1).mH
        for sweep in range(len(a) - 2):
            for top in range(sweep + 1, len(a), BANDWIDTH):
                rows, near = slice(top, top + BANDWIDTH), slice(max(top - BANDWIDTH, sweep), top + 2 * BANDWIDTH)
                column = a[rows, near.start, None]
                v, tau = torch.geqrf(column.where(column.abs() > NEGLIGIBLE, 0))  # MKL's makes NaN of subnormals
                a[rows, near] = torch.ormqr(v, tau, a[rows, near], transpose=True)
                a[near, rows] = torch.ormqr(v, tau, a[near, rows], left=False)
                reflectors[sweep, top - sweep - 1 :][: len(v)] = torch.cat([tau, v[1:, 0]])
        return torch.stack([a.diagonal(), torch.cat([a.diagonal(-1), a.new_zeros(1)])], 1)

    def secular_roots(self, poles: Tensor, weights: Tensor) -> Tensor:
        numbers = torch.arange(poles.shape[1], device=poles.device).expand_as(poles)

        def secular(origins: Tensor, offsets: Tensor) -> Tensor:
            distances = poles[:, None] - poles.gather(1, origins)[..., None]
            distances.add_(numbers[:, None] - origins[..., None], alpha=NEGLIGIBLE)
            return 1 + (weights[:, None] / (distances - offsets[..., None])).sum(2)

        half_gaps = torch.cat([(poles.diff() + NEGLIGIBLE) / 2, 2 * weights.sum(1, keepdim=True)], 1)
        is_nearer_the_next = (secular(numbers, half_gaps) < 0) & (numbers < poles.shape[1] - 1)
        signs, low, high = 1 - 2 * is_nearer_the_next, torch.zeros_like(numbers), half_gaps.view(torch.int64)
        for _ in range(63):  # a bisection of the offsets' bits
            middle = high - (high - low) // 2
            is_short = signs * secular(numbers + is_nearer_the_next, signs * middle.view(torch.float64)) < 0
            low, high = middle.where(is_short, low), high.where(is_short, middle)
        return signs * high.view(torch.float64)
