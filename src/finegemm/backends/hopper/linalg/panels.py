"""Chooses and launches the panel kernels of the factorizations, and of the eigenvalues of a band."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.backends.hopper.common import device, sources
from finegemm.backends.hopper.common.sources import SHORT_NAMES, structs
from finegemm.backends.panels import BANDWIDTH, NEGLIGIBLE, Method
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher

DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128
MOST_CTAS, MAILBOX_BYTES, WIDEST = 144, 640 << 10, 128
TAKEN_BY_A_THREAD, TILE = 4, 64
TILE_ROOM = TILE * (TILE + 6)  # numbers in shared memory for a padded tile of tiles.cuh, and a few more


class Kernel(NamedTuple):
    file: str
    parameter: str  # its struct
    dtype: torch.dtype
    threads: int
    shared_bytes: int = 0
    width: int = 0  # the most columns of a subpanel
    rows_each: int = 1  # of a thread
    cta_rows: tuple[int, int] = 0, 0  # of a subpanel, for the first CTA and for each other one
    cooperative: bool = False  # its CTAs wait for each other, so each needs an SM
    is_unit: bool = False  # its triangle has ones on the diagonal

    def ctas(self, rows: int) -> int:
        return 1 + ceil_div(max(rows - self.cta_rows[0], 0), self.cta_rows[1])


BISECTOR = Kernel("bisect", "BisectParams", torch.float64, 256, width=8)  # that many threads share an eigenvalue
ROOT_FINDER = Kernel("secular", "SecularParams", torch.float64, 256, width=8)  # likewise


@functools.cache
def choices(method: Method, dtype: torch.dtype) -> list[Kernel]:
    """The quickest first. A thread has room for 512 bytes of the matrix, so taller subpanels are narrower."""
    size, room = dtype.itemsize, 512 // dtype.itemsize
    if method == "cholesky":
        return [Kernel("cholesky_panel", "PanelParams", dtype, 4 * TILE, 3 * TILE_ROOM * size, 256, 1, (TILE, TILE))]
    if method == "lu":
        lu = Kernel("lu_panel", "LuParams", dtype, 0, cooperative=True)
        shapes = (room, 256), (room // 4, 640)
        return [lu._replace(width=w, threads=t, shared_bytes=t * (128 + size), cta_rows=(t, t)) for w, t in shapes]
    qr, room = Kernel("qr_panel", "QrParams", dtype, 256, cooperative=True), min(room, 64)
    strips = (room, room // 4), (room, room // 2), (room, room), (16, room)
    return [qr._replace(width=w, rows_each=rows, cta_rows=(w, qr.threads // w * rows)) for w, rows in strips]


@functools.lru_cache(4096)
def kernel_for(method: Method, dtype: torch.dtype, rows: int, sms: int) -> Kernel | None:
    return next((k for k in choices(method, dtype) if not k.cooperative or k.ctas(rows) <= min(sms, MOST_CTAS)), None)


def follower(lu: Kernel) -> Kernel:
    threads, triangle = 8 * lu.width, lu.width * (lu.width + 1)
    return Kernel("lu_follow", "FollowParams", lu.dtype, threads, (triangle + threads) * lu.dtype.itemsize, lu.width)


def taker(dtype: torch.dtype) -> Kernel:
    return Kernel("lu_take_rows", "TakeRowsParams", dtype, 256)


def solver(dtype: torch.dtype, is_unit: bool) -> Kernel:
    return Kernel("solve_lower", "SolveParams", dtype, 4 * TILE, 2 * TILE_ROOM * dtype.itemsize, is_unit=is_unit)


def chaser(dtype: torch.dtype) -> Kernel:
    room = 2 * BANDWIDTH * (BANDWIDTH + 16) * dtype.itemsize  # for two padded squares, and some vectors
    return Kernel("chase_bulges", "ChaseParams", dtype, 256, room, BANDWIDTH, cooperative=True)


def bounder(dtype: torch.dtype) -> Kernel:
    return Kernel("product_and_bound", "BoundParams", dtype, 256)


@functools.cache
def program(kernel: Kernel) -> Program:
    real = kernel.dtype.to_real()
    constants = {
        "IS_COMPLEX": kernel.dtype.is_complex,
        "IS_UNIT": kernel.is_unit,
        "WIDTH": kernel.width,
        "THREADS": kernel.threads,
        "ROWS_EACH": kernel.rows_each,
        "EACH": TAKEN_BY_A_THREAD,
        "TILE": TILE,
        "SHARED_BYTES": kernel.shared_bytes,
        "MOST_CTAS": MOST_CTAS,
        "MAILBOX_BYTES": MAILBOX_BYTES,
    }
    name = f"linalg_{kernel.file}_{'c' * kernel.dtype.is_complex}{SHORT_NAMES[real]}"
    name += f"_{kernel.width}x{kernel.rows_each}" * (kernel.width > 0) + "_unit" * kernel.is_unit
    types = f"using Real = {'double' if real == torch.float64 else 'float'};\n#define POLE_GAP {NEGLIGIBLE.hex()}\n"
    return sources.program(name, f"linalg/{kernel.file}.cu", kernel.parameter, constants, types)


def every_program() -> list[Program]:
    methods: tuple[Method, ...] = "lu", "cholesky", "qr"
    kernels = [kernel for dtype in DTYPES for method in methods for kernel in choices(method, dtype)]
    kernels += [follower(kernel) for dtype in DTYPES for kernel in choices("lu", dtype)]
    kernels += [make(dtype) for make in (taker, bounder) for dtype in DTYPES]
    kernels += [solver(dtype, is_unit) for dtype in DTYPES for is_unit in (False, True)]
    kernels += [chaser(torch.float64), chaser(torch.complex128), BISECTOR, ROOT_FINDER]
    return list(map(program, kernels))


@functools.lru_cache(4096)
def _launcher(kernel: Kernel, across: int, down: int, gpu: int) -> Launcher:
    """Call it with the fields of its struct."""
    geometry = Geometry((across, down, 1), kernel.threads, kernel.shared_bytes, cooperative=kernel.cooperative)
    return Launcher(program(kernel), gpu, geometry, getattr(structs(), kernel.parameter))


def _corner(panel: Tensor, first: int) -> tuple[int, int]:
    """The address of the diagonal's entry in row `first`, and the panel's pitch."""
    pitch = panel.stride(0) * panel.itemsize
    return panel.data_ptr() + first * (pitch + panel.itemsize), pitch


def _with_strides(matrix: Tensor, backwards: bool = False) -> tuple[int, int, int]:
    """If `backwards`, with the rows and the columns in reverse."""
    (down, across), size = matrix.stride(), matrix.itemsize
    if not backwards:
        return matrix.data_ptr(), down * size, across * size
    last = (matrix.shape[0] - 1) * down + (matrix.shape[1] - 1) * across
    return matrix.data_ptr() + last * size, -down * size, -across * size


class PanelKernels:
    def __init__(self, dtype: torch.dtype, gpu: torch.device, settings: Settings) -> None:
        self._dtype, self._gpu, sms = dtype, gpu.index, device.describe(gpu.index).sms
        self._sms, self._tag = min(settings.num_sms or sms, sms), 1
        self._memory = torch.zeros(MAILBOX_BYTES + 8 * WIDEST, dtype=torch.uint8, device=gpu)
        self._mail = self._memory.data_ptr()
        self._moves = self._mail + MAILBOX_BYTES

    def width(self, method: Method, rows: int) -> int:
        kernel = kernel_for(method, self._dtype, rows, self._sms)
        return kernel.width if kernel else 0

    def _factor(self, method: Method, panel: Tensor, first: int, stop: int, *rest: int) -> Kernel:
        rows = panel.shape[0]
        kernel = kernel_for(method, self._dtype, rows, self._sms)
        assert kernel and stop - first <= kernel.width
        start = _launcher(kernel, kernel.ctas(rows - first), 1, self._gpu)
        start(*_corner(panel, first), self._mail, rows - first, stop - first, self._tag, first, *rest)
        self._tag += stop - first + 1
        return kernel

    def lu(self, panel: Tensor, first: int, stop: int, solved: int, pivots: Tensor, order: Tensor) -> None:
        lists = pivots.data_ptr() + 4 * first, order.data_ptr() + 4 * first, self._moves
        kernel, columns = follower(self._factor("lu", panel, first, stop, *lists)), panel.shape[1]
        start = _launcher(kernel, ceil_div(columns, kernel.threads // kernel.width), 1, self._gpu)
        start(*_corner(panel, first), self._moves, stop - first, first, solved - first, columns - first)

    def take_rows(self, matrix: Tensor, order: Tensor, count: int) -> Tensor:
        kernel, columns = taker(self._dtype), matrix.shape[1]
        top = matrix.new_empty(count, columns)
        start = _launcher(kernel, ceil_div(columns, kernel.threads * TAKEN_BY_A_THREAD), count, self._gpu)
        start(*_corner(matrix, 0), order.data_ptr(), top.data_ptr(), count, columns)
        return top

    def solve(self, triangle: Tensor, upper: bool, unit: bool, b: Tensor) -> None:
        triangle = triangle.resolve_conj().resolve_neg()
        if b.numel():  # read backwards, an upper triangle is a lower one
            start = _launcher(solver(self._dtype, unit), ceil_div(b.shape[1], TILE), 1, self._gpu)
            start(*_with_strides(triangle, upper), *_with_strides(b, upper), *b.shape)

    def product_and_bound(self, a: Tensor, x: Tensor) -> Tensor:
        a, columns = a.resolve_neg(), x.mT.clone(memory_format=torch.contiguous_format)
        kernel, count, out = bounder(self._dtype), len(columns), x.new_empty(len(a), 2 * len(columns))
        rows = kernel.threads // 32 if a.stride(1) == 1 else 32  # of a CTA
        if out.numel():
            start = _launcher(kernel, ceil_div(len(a), rows) * count, 1, self._gpu)
            start(*_with_strides(a), columns.data_ptr(), out.data_ptr(), *a.shape, count, rows, a.is_conj())
        return out

    def cholesky(self, panel: Tensor, first: int, stop: int) -> None:
        self._factor("cholesky", panel, first, stop)

    def qr(self, panel: Tensor, first: int, stop: int, v: Tensor, tau: Tensor) -> Tensor | None:
        t = panel.new_empty(stop - first, stop - first)
        self._factor("qr", panel, first, stop, *_corner(v, first), tau.data_ptr() + first * tau.itemsize, t.data_ptr())
        return t

    def chase_bulges(self, band: Tensor, reflectors: Tensor | None) -> Tensor:
        side, wide = len(band), torch.promote_types(band.dtype, torch.float64)
        padded = band.new_zeros(side + BANDWIDTH, 2 * BANDWIDTH, dtype=wide)
        padded[:side, : BANDWIDTH + 1] = band
        finished = band.new_zeros(side, dtype=torch.int32)
        sweeps = side // (2 * BANDWIDTH) + 1  # at a time, since each follows two steps behind the one before
        start = _launcher(chaser(wide), min(sweeps, self._sms), 1, self._gpu)
        start(padded.data_ptr(), finished.data_ptr(), *(0, 0) if reflectors is None else _corner(reflectors, 0), side)
        return padded[:side, :2]

    def secular_roots(self, poles: Tensor, weights: Tensor) -> Tensor:
        tensors = poles.contiguous(), weights.contiguous(), poles.new_empty(poles.shape)
        start = _launcher(ROOT_FINDER, ceil_div(poles.numel() * ROOT_FINDER.width, ROOT_FINDER.threads), 1, self._gpu)
        start(*(x.data_ptr() for x in tensors), poles.shape[1], poles.numel())
        return tensors[-1]

    def band_eigenvalues(self, band: Tensor) -> Tensor:
        side, tridiagonal = len(band), self.chase_bulges(band, None)
        diagonal, beside = tridiagonal[:, 0].real.contiguous(), tridiagonal[:, 1].abs().roll(1)
        radius = 1.01 * (diagonal.abs().max() + 2 * beside.max())
        tensors = diagonal, beside.square(), radius, torch.empty_like(diagonal)
        start = _launcher(BISECTOR, ceil_div(side * BISECTOR.width, BISECTOR.threads), 1, self._gpu)
        start(*(x.data_ptr() for x in tensors), side)
        return tensors[-1].to(band.dtype.to_real())
