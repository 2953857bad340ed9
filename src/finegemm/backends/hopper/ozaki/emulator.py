"""Launches the kernels of emulated products. Each launcher is kept for its layouts."""

import functools
from typing import Any

import torch
from torch import Tensor

from finegemm.backends.emulator import Integers, residue_bytes
from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.sources import divisor, matrices, structs
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm import launch
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.backends.hopper.ozaki import programs
from finegemm.backends.interface import Product
from finegemm.base.formats import BYTES
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout, plain_layout
from finegemm.base.operand import Operand
from finegemm.base.options import Settings
from finegemm.jit.driver import Geometry, Launcher, address

THREADS, SPLIT_ROWS = 256, 32
_kept = functools.lru_cache(1024)


def _integers(values: Layout) -> Any:
    """The Integers struct, without its addresses and width."""
    return structs().Integers(matrices(values), rows=values.shape[1], columns=values.shape[2])


@_kept
def _surveyor(values: Layout, balanced: bool, gpu: int) -> Launcher:
    def parameter(*addresses: int) -> Any:
        p = structs().SurveyParams(_integers(values))
        p.x.values.data, p.x.norms, p.x.balance, p.largest = addresses
        return p

    rows = programs.survey_rows(values.dtype)
    geometry = Geometry((ceil_div(values.shape[1], rows), 1, 1), 32 * rows)
    return Launcher(programs.survey_program(values.dtype, balanced), gpu, geometry, parameter)


@_kept
def _splitter(values: Layout, count: int, words: int, inverted: bool, gpu: int) -> Launcher:
    (_, rows, columns), (_, row_stride, column_stride) = values.shape, values.strides
    row_tiles, k_steps = ceil_div(rows, SPLIT_ROWS), ceil_div(columns, LINE_BYTES)
    k_major = column_stride <= row_stride or rows == 1
    blank = structs().SplitParams(
        x=_integers(values),
        tiles=divisor(k_steps if k_major else row_tiles),
        count=count,
        k_steps=k_steps,
        k_major=k_major,
        vectors=values.has_aligned_rows(),
        moduli=programs.moduli_table(count, words, inverted),
    )

    def parameter(*arguments: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.x.values.data, p.x.norms, p.x.balance, p.x.width, p.residues = arguments
        return p

    geometry = Geometry((row_tiles * k_steps, 1, 1), THREADS)
    return Launcher(programs.split_program(values.dtype, words), gpu, geometry, parameter)


def _products(count: int, m: int, n: int) -> Layout:
    pitch = residue_bytes(1, 1, n)
    return Layout((count, m, pitch), (m * pitch, pitch, 1), torch.uint8)


@_kept
def _multiplier(
    count: int, m: int, n: int, k: int, skipped: int, gpu: torch.device, room: device.Device, settings: Settings
) -> Launcher:
    problem = Problem(count, m - skipped, n, k, BYTES, torch.uint8)

    def operand(rows: int, wanted: int) -> Operand:
        """Every box is then one run in memory."""
        shape = count * problem.k_steps, wanted, LINE_BYTES
        return Operand(Layout(shape, (rows * LINE_BYTES, LINE_BYTES, 1), torch.uint8), None, BYTES)

    job = Product(operand(m, problem.m), operand(n, n), _products(count, problem.m, n)._replace(device=gpu))
    config = programs.best_config(problem, room, settings.num_sms)
    return launch.launcher(job, problem, config, settings, moduli=programs.moduli_table(count, 1, False))


@_kept
def _recombiner(count: int, out: Layout, addend: Layout | None, negated: bool, gpu: int) -> Launcher:
    _, m, n = out.shape
    blank = structs().RecombineParams.from_buffer_copy(programs.recombine_constants(count))
    blank.products, blank.a.rows, blank.b.rows = matrices(_products(count, m, n)), m, n
    blank.quads_per_row, blank.negated = divisor(ceil_div(n, 4)), negated
    blank.out, blank.out_vectors = matrices(out), n % 4 == 0 and out.has_aligned_rows()
    if addend:
        blank.addend, blank.addend_vectors = matrices(addend), n % 4 == 0 and addend.has_aligned_rows()

    def parameter(*arguments: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.products.data, p.out.data, p.addend.data, p.a.norms, p.a.width, p.b.norms, p.b.width = arguments
        return p

    geometry = Geometry((ceil_div(m * ceil_div(n, 4), THREADS), 1, 1), THREADS)
    return Launcher(programs.recombine_program(out.dtype, programs.product_words(count)), gpu, geometry, parameter)


class Emulator:
    def __init__(self, device: torch.device, settings: Settings) -> None:
        self._device, self._settings = device, settings

    def survey(self, values: Tensor, balance: Tensor | None, largest: Tensor | None = None) -> Tensor:
        norms = torch.empty(values.shape[0], dtype=torch.int32, device=self._device)
        start = _surveyor(plain_layout(values), balance is not None, self._device.index)
        start(values.data_ptr(), norms.data_ptr(), address(balance), address(largest))
        return norms

    def split(self, operand: Integers, count: int, inverted: bool, residues: Tensor) -> None:
        values, norms, width, balance = operand
        start = _splitter(plain_layout(values), count, programs.operand_words(width), inverted, self._device.index)
        start(values.data_ptr(), norms.data_ptr(), address(balance), width, residues.data_ptr())

    def multiply(
        self, a: Tensor, b: Tensor, count: int, shape: tuple[int, int, int], products: Tensor, skipped: int = 0
    ) -> None:
        start = _multiplier(count, *shape, skipped, self._device, device.describe(self._device.index), self._settings)
        start(a.data_ptr() + skipped * LINE_BYTES, 0, b.data_ptr(), 0, products.data_ptr(), 0)

    def recombine(
        self, products: Tensor, count: int, a: Integers, b: Integers, out: Tensor, addend: Tensor | None, negated: bool
    ) -> None:
        added = None if addend is None else plain_layout(addend)
        start = _recombiner(count, plain_layout(out), added, negated, self._device.index)
        shifts = a.norms.data_ptr(), a.width, b.norms.data_ptr(), b.width
        start(products.data_ptr(), out.data_ptr(), address(addend), *shifts)
