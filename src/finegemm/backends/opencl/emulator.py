"""The steps of emulated products, in integer and FP32 arithmetic alone."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from finegemm.backends.emulator import Integers, Survey
from finegemm.backends.opencl.device import Device
from finegemm.backends.opencl.product import Multiplier
from finegemm.backends.opencl.programs import WORDS, Program
from finegemm.backends.opencl.regions import Region, Regions, optional_region, region_of, within
from finegemm.base import moduli
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.layout import ALIGNMENT, Layout
from finegemm.base.moduli import MODULI

_POWERS = 96 + 36  # split.cl raises by under 96, and its highest limb by 36 more


def _table(rows: list[list[int]]) -> Region:
    return region_of(torch.from_numpy(np.array(rows, np.uint32).view(np.int32)))


@functools.cache
def _powers(count: int, inverted: bool) -> Region:
    """As split.cl says."""
    pairs = zip(MODULI, moduli.inverses(count) if inverted else [1] * count, strict=False)
    return _table([[p, *((factor << i) % p for i in range(_POWERS))] for p, factor in pairs])


@functools.cache
def _terms(count: int) -> Region:
    """As recombine.cl says."""
    pairs = *zip((2**26 // p for p in MODULI), moduli.cofactors(count), strict=False), (0, -moduli.period(count))
    return _table([[reciprocal, *moduli.digits(value, 32, WORDS)] for reciprocal, value in pairs])


def _moduli(count: int, rows: int, columns: int) -> Region:
    """A matrix full of each."""
    values = torch.from_numpy(np.array(MODULI, np.float32))
    return Region(values, Layout((count, rows, columns), (1, 0, 0), torch.float32))


def _residues(room: Tensor, count: int, rows: int, columns: int, dtype: torch.dtype = torch.int8) -> Region:
    pitch = round_up(columns, ALIGNMENT)
    return Region(room, Layout((count, rows, columns), (rows * pitch, pitch, 1), dtype))


def _vector(values: Tensor | None) -> Region | None:
    return None if values is None else region_of(values[None])


class Emulator:
    """The operands' residues are signed, and the products' unsigned."""

    def __init__(self, device: Device) -> None:
        self._device, self._items = device, device.limits.simple_items

    def _step(
        self,
        kernel: str,
        dtype: torch.dtype,
        regions: Regions,
        axes: Sequence[str],
        groups: Callable[[int, int], int],
        *options: int,
    ) -> None:
        """The last region is the result, whose rows and columns give the number of work-groups."""
        device, program = self._device, Program(kernel, dtype, self._items)

        def launch(*piece: Region) -> None:
            matrices = [*map(device.memory.source, piece[:-1]), device.memory.result(piece[-1])]
            device.launch(program, groups(*piece[-1].shape[1:]), matrices, *options)

        for piece in within(device.limits.buffer_bytes, regions, axes):
            device.run(launch, *piece)

    def _one_item_each(self, rows: int, columns: int) -> int:
        return rows * ceil_div(columns, self._items)

    def survey(self, values: Tensor, balance: Tensor | None, largest: Tensor | None = None) -> Tensor:
        table = values.new_empty((len(Survey._fields), len(values)), dtype=torch.int32)
        regions = region_of(values), _vector(balance), region_of(table)
        self._step("survey", values.dtype, regions, (".r.", "...", "..r"), lambda _, rows: self._one_item_each(1, rows))
        if largest is not None:
            largest.clamp_(min=table.amax(1))
        return table[0]

    def split(self, operand: Integers, count: int, inverted: bool, residues: Tensor) -> None:
        values, norms, width, balance = operand
        sources = region_of(values), _vector(norms), _vector(balance), _powers(count, inverted)
        regions, axes = (*sources, _residues(residues, count, *values.shape)), (".rk", "..r", "..k", "...", ".rk")
        self._step("split", values.dtype, regions, axes, self._one_item_each, width)

    def multiply(
        self, a: Tensor, b: Tensor, count: int, shape: tuple[int, int, int], products: Tensor, skipped: int = 0
    ) -> None:
        m, n, k = shape
        left, right = _residues(a, count, m, k).cut(1, skipped, m), _residues(b, count, n, k)
        out = _residues(products, count, m - skipped, n, torch.uint8)
        regions = left, _moduli(count, m - skipped, ceil_div(k, 128)), right, None, None, out, _moduli(count, 1, n)
        Multiplier(self._device, stays=False).multiply([regions])

    def recombine(
        self, products: Tensor, count: int, a: Integers, b: Integers, out: Tensor, addend: Tensor | None, negated: bool
    ) -> None:
        residues = _residues(products, count, len(out), out.shape[1], torch.uint8)
        regions = residues, _terms(count), _vector(a.norms), _vector(b.norms), optional_region(addend), region_of(out)
        axes = ".mn", "...", "..m", "..n", ".mn", ".mn"
        self._step("recombine", out.dtype, regions, axes, self._one_item_each, a.width, b.width, negated)
