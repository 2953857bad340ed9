"""The products inside the factorizations: emulated where that is faster and the guard allows it, else native.

A bound in the norms of rows and columns would pass LAPACK's ratios, but lose the small entries of graded and sparse
matrices. So each product keeps the entrywise promise of `matmul`, and the host waits for its guard.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from finegemm import backends
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.options import Settings
from finegemm.linalg import config
from finegemm.ops.emulation import choice, cost, devices, product
from finegemm.ops.emulation.cost import Pieces, Rates, Shape
from finegemm.ops.emulation.product import Refusal

MOST_COLUMNS = 4096  # of a piece: wider ones only take more memory
FEWEST_COLUMNS = 128  # of a temporary, however small the workspace is
FEWEST_TERMS = 1 << 26  # M * N * K, below which emulation never pays
HOST_SECONDS = 200e-6  # an emulated product's launches, and the wait for its guard


@functools.lru_cache(4096)
def pieces_for(shape: Shape, moduli: int, room: int, rates: Rates | None, widest: int) -> Pieces | None:
    """None if the product is to run natively. Without rates, only lack of room is a reason."""
    even = round_up(ceil_div(shape.n, ceil_div(shape.n, widest)), 256)  # the model counts a narrow last piece as whole
    fitting = cost.pieces_within(room, shape._replace(n=min(shape.n, widest, even)), moduli, rates or devices.H100)
    if fitting is None or rates is None:
        return fitting
    seconds = cost.emulated_seconds(shape, moduli, fitting, rates) + cost.pass_seconds(shape, rates) + HOST_SECONDS
    return fitting if seconds < cost.native_seconds(shape, rates) else None


def _reflect_a_few(v: Tensor, t: Tensor, columns: Tensor) -> None:
    """The terms of V's ones come last, as in LAPACK. Every term after a dominant one would round at its size."""
    width = len(t)
    square, top, rest = v[:width].tril(-1), columns[:width], columns[width:]
    weights = t @ (square.mH @ top).addmm_(v[width:].mH, rest).add_(top)
    top.sub_((square @ weights).add_(weights))
    rest.addmm_(v[width:], weights, alpha=-1)


def _add_triangle_times(out: Tensor, triangle: Tensor, upper: bool, x: Tensor, beta: int, alpha: int) -> Tensor:
    """As out.addmm_, but it skips most of the zeros, which would double the work."""
    if len(triangle) <= config.STRIP:
        return out.addmm_(triangle, x, beta=beta, alpha=alpha)
    for first in range(0, len(triangle), config.STRIP):
        rows = slice(first, first + config.STRIP)
        inner = slice(first, None) if upper else slice(rows.stop)
        out[rows].addmm_(triangle[rows, inner], x[inner], beta=beta, alpha=alpha)
    return out


class Updates:
    """For one part. `colocated` parts divide its device's workspace, and `taken` bytes of its share are in use.

    If it `needs_emulation`, it raises Refusal when the guard refuses a product larger than all emulated ones together.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        device: torch.device,
        settings: Settings,
        colocated: int = 1,
        taken: int = 0,
        needs_emulation: bool = False,
    ) -> None:
        backend, always = backends.choose(settings.backend, device), settings.emulate == "always"
        self._emulator, self._dtype, self._needs_emulation = backend.emulator(device, settings), dtype, needs_emulation
        room = max(devices.workspace_of(device, settings) // colocated - taken, 0) // 2  # for each of its streams
        self._room, self._temporary_elements = room * 3 // 4, room // 4 // dtype.itemsize  # for residues, and the rest
        self._allowed = choice.may_emulate(FEWEST_TERMS, 1, 1, device, settings) and (
            always or backend.package.EMULATES
        )
        self._rates = devices.rates_of(backend.name, device) if self._allowed and not always else None
        self._emulated_terms = 0
        self.kernels = backend.panel_kernels(dtype, device, settings)
        self.moduli, self.was_refused = 0, False  # the most of any product; whether the guard sent any to torch

    def _pieces(self, m: int, n: int, k: int, widest: int = MOST_COLUMNS, moduli: int = 0) -> Pieces | None:
        """For that many moduli, or the usual number. None if the product is to run natively."""
        if not self._allowed or m * n * k < (FEWEST_TERMS if self._rates else 1):
            return None
        (shape, copies), usual = choice.real_product(m, n, k, self._dtype), product.USUAL_MODULI[self._dtype.to_real()]
        return pieces_for(shape, moduli or usual[0], self._room - copies, self._rates, widest)

    def _emulated(
        self, out: Tensor, a: Tensor, b: Tensor, subtracts: bool, first_row: Callable[[int], int] | None = None
    ) -> bool:
        (m, n), k, parts = out.shape, a.shape[1], 1 + out.is_complex()
        widest = config.STAIR if first_row else MOST_COLUMNS
        if not self._pieces(m, n, k, widest) or (parts > 1 and out.stride(1) != 1):
            return False
        try:
            if parts > 1:
                (a, b), out = choice.as_real(a, b), torch.view_as_real(out).flatten(1)
            operands = product.guarded(self._emulator, a, b.mT, choice.tolerance_for(k, self._dtype), may_balance=True)
            if not (pieces := self._pieces(m, n, k, widest, operands.moduli)):
                raise Refusal(f"faster than {operands.moduli} moduli")
            stairs = (lambda column: first_row(column // parts)) if first_row else (lambda column: 0)
            product.multiply(self._emulator, operands, pieces, out, out if subtracts else None, subtracts, stairs)
        except torch.OutOfMemoryError:
            return False
        except Refusal:
            if self._needs_emulation and m * n * k > self._emulated_terms:
                raise
            self.was_refused = True
            return False
        self.moduli, self._emulated_terms = max(self.moduli, operands.moduli), self._emulated_terms + m * n * k
        return True

    def columns_at_a_time(self, rows: int) -> int:
        """For which a temporary of that many rows fits the workspace."""
        return max(self._temporary_elements // rows // FEWEST_COLUMNS, 1) * FEWEST_COLUMNS

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        out = a.new_empty(a.shape[0], b.shape[1])
        return out if self._emulated(out, a, b, False) else torch.mm(a, b, out=out)

    def subtract(self, out: Tensor, a: Tensor, b: Tensor) -> None:
        """out -= a @ b."""
        if not self._emulated(out, a, b, True):
            out.addmm_(a, b, alpha=-1)

    def subtract_below(self, out: Tensor, a: Tensor, b: Tensor, first_row: Callable[[int], int], stair: int) -> None:
        """As `subtract`, but each column matters only from its `first_row` down. Above that it may get anything."""
        if not self._emulated(out, a, b, True, first_row):
            for column in range(0, out.shape[1], stair):
                row, columns = first_row(column), slice(column, column + stair)
                out[row:, columns].addmm_(a[row:], b[:, columns], alpha=-1)

    def solve(self, triangle: Tensor, upper: bool, unit: bool, b: Tensor) -> None:
        """BLAS's trsm, in place. It recurses on halves, so most of the work is in large products."""
        if len(triangle) <= config.SOLVED_TRIANGLE:
            self.kernels.solve(triangle, upper, unit, b)
            return
        first, second = config.halves(len(b), upper)
        self.solve(triangle[first, first], upper, unit, b[first])
        self.subtract(b[second], triangle[second, first], b[first])
        self.solve(triangle[second, second], upper, unit, b[second])

    def triangle_of(self, v: Tensor, tau: Tensor) -> Tensor:
        """The T for which the reflectors' product is I - V T V^H."""
        transposed = torch.diag(tau)  # T's inverse has 1 / tau on its diagonal and V^H V above it, but tau may be 0
        self.solve(self.product(v.mH, v).mul_(tau).mT, False, True, transposed)
        return transposed.mT

    def reflect(self, v: Tensor, t: Tensor, columns: Tensor, adjoint: bool = True) -> None:
        """Multiplies by I - V T V^H, or its adjoint. The guard would refuse T and V's top, for their zeros."""
        t, width = t.mH if adjoint else t, len(t)
        if columns.shape[1] <= config.FEW_COLUMNS:
            _reflect_a_few(v, t, columns)
            return
        most = self.columns_at_a_time(2 * width)
        most = min(most, MOST_COLUMNS) if columns.is_complex() else most  # which bounds the copies
        for some in columns.split(most, 1) if columns.shape[1] > most else (columns,):
            projections = self.product(v.mH, some)
            weights = _add_triangle_times(torch.empty_like(projections), t, not adjoint, projections, 0, 1)
            if self._pieces(len(v) - width, some.shape[1], width):
                self.subtract(some[width:], v[width:], weights)
                _add_triangle_times(some[:width], v[:width], False, weights, 1, -1)
            else:
                some.addmm_(v, weights, alpha=-1)
