"""Chooses and launches the panel kernels of the factorizations."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.backends.hopper.common import device, sources
from finegemm.backends.hopper.common.sources import SHORT_NAMES, structs
from finegemm.backends.panels import Method
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher

DTYPES = torch.float32, torch.float64, torch.complex64, torch.complex128
MOST_CTAS, MAILBOX_BYTES, WIDEST = 144, 640 << 10, 128
TAKEN_BY_A_THREAD, TILE = 4, 64


class Kernel(NamedTuple):
    file: str
    dtype: torch.dtype
    width: int
    threads: int
    rows_each: int = 1  # of a thread

    @property
    def shared_bytes(self) -> int:
        if self.file == "lu_follow":
            return (self.width * (self.width + 1) + self.threads) * self.dtype.itemsize
        if self.file in ("cholesky_panel", "solve_unit_lower"):
            return TILE * (TILE + 6) * (2 + (self.file == "cholesky_panel")) * self.dtype.itemsize
        return self.threads * (128 + self.dtype.itemsize) * (self.file == "lu_panel")

    def ctas(self, rows: int) -> int:
        """Of a panel kernel."""
        if self.file == "qr_panel":
            return 1 + ceil_div(max(rows - self.width, 0), self.threads // self.width * self.rows_each)
        return ceil_div(rows, TILE if self.file == "cholesky_panel" else self.threads)


@functools.cache
def choices(method: Method, dtype: torch.dtype) -> list[Kernel]:
    """The quickest first. A thread has room for 512 bytes of the matrix, so taller subpanels are narrower."""
    room = 512 // dtype.itemsize
    if method == "cholesky":
        return [Kernel("cholesky_panel", dtype, 256, 4 * TILE)]
    if method == "lu":
        return [Kernel("lu_panel", dtype, room, 256), Kernel("lu_panel", dtype, room // 4, 640)]
    room = min(room, 64)
    return [Kernel("qr_panel", dtype, *shape) for shape in ((room, 256, room // 4), (room, 256, room), (16, 256, room))]


@functools.lru_cache(4096)
def kernel_for(method: Method, dtype: torch.dtype, rows: int, sms: int) -> Kernel | None:
    """The CTAs of LU and QR wait for each other, so each needs an SM."""
    fitting = (k for k in choices(method, dtype) if method == "cholesky" or k.ctas(rows) <= min(sms, MOST_CTAS))
    return next(fitting, None)


def follower(lu_panel: Kernel) -> Kernel:
    return Kernel("lu_follow", lu_panel.dtype, lu_panel.width, 8 * lu_panel.width)


def taker(dtype: torch.dtype) -> Kernel:
    return Kernel("lu_take_rows", dtype, 0, 256)


def solver(dtype: torch.dtype) -> Kernel:
    return Kernel("solve_unit_lower", dtype, 0, 4 * TILE)


def bounder(dtype: torch.dtype) -> Kernel:
    return Kernel("product_and_bound", dtype, 0, 256)


_PARAMETERS = {
    "cholesky_panel": "PanelParams",
    "solve_unit_lower": "SolveParams",
    "lu_panel": "LuParams",
    "lu_follow": "FollowParams",
    "lu_take_rows": "TakeRowsParams",
    "product_and_bound": "BoundParams",
    "qr_panel": "QrParams",
}


@functools.cache
def program(kernel: Kernel) -> Program:
    real = kernel.dtype.to_real()
    constants = {
        "IS_COMPLEX": kernel.dtype.is_complex,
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
    name += f"_{kernel.width}x{kernel.rows_each}" * (kernel.width > 0)
    types = f"using Real = {'double' if real == torch.float64 else 'float'};"
    return sources.program(name, f"linalg/{kernel.file}.cu", _PARAMETERS[kernel.file], constants, types)


def every_program() -> list[Program]:
    methods: tuple[Method, ...] = "lu", "cholesky", "qr"
    kernels = [kernel for dtype in DTYPES for method in methods for kernel in choices(method, dtype)]
    kernels += [follower(kernel) for kernel in kernels if kernel.file == "lu_panel"]
    kernels += [make(dtype) for make in (taker, solver, bounder) for dtype in DTYPES]
    return list(map(program, kernels))


@functools.lru_cache(4096)
def _launcher(kernel: Kernel, across: int, down: int, gpu: int) -> Launcher:
    """Call it with the fields of its struct."""
    together = kernel.file in ("lu_panel", "qr_panel")
    geometry = Geometry((across, down, 1), kernel.threads, kernel.shared_bytes, together=together)
    return Launcher(program(kernel), gpu, geometry, getattr(structs(), _PARAMETERS[kernel.file]))


def _corner(panel: Tensor, first: int) -> tuple[int, int]:
    """The address of the diagonal's entry in row `first`, and the panel's pitch."""
    pitch = panel.stride(0) * panel.itemsize
    return panel.data_ptr() + first * (pitch + panel.itemsize), pitch


def _with_strides(matrix: Tensor) -> tuple[int, int, int]:
    (down, across), size = matrix.stride(), matrix.itemsize
    return matrix.data_ptr(), down * size, across * size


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

    def solve_unit_lower(self, triangle: Tensor, b: Tensor) -> None:
        start = _launcher(solver(self._dtype), ceil_div(b.shape[1], TILE), 1, self._gpu)
        start(*_with_strides(triangle), *_with_strides(b), *b.shape)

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
