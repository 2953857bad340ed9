"""Launches the steps of emulated products. Each launcher is kept for its layouts."""

import functools
import struct
from typing import Any

import torch
from torch import Tensor

from finegemm.backends.emulator import UNIT, Integers
from finegemm.backends.triton.kernels import ozaki
from finegemm.backends.triton.launch import Given, Launcher, Pointer, Size, matrices, tiling
from finegemm.backends.triton.targets import INTERPRETED, Target, target_of
from finegemm.base import moduli
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout, plain_layout
from finegemm.base.moduli import MODULI
from finegemm.base.options import Settings
from finegemm.jit.driver import address

LIMB_BITS, DIGIT_BITS, SAFE_TERMS = ozaki.LIMB_BITS.value, ozaki.DIGIT_BITS.value, ozaki.SAFE_TERMS.value
_kept = functools.lru_cache(1024)


def _at_least(needed: int, choices: tuple[int, ...]) -> int:
    """Few choices mean few kernels."""
    return next(choice for choice in choices if choice >= needed)


def _bits_of(values: Layout) -> Any:
    return matrices(0, values, torch.int64 if values.dtype.itemsize == 8 else torch.int32)


def _ints(index: int, present: bool = True) -> Pointer | None:
    return Pointer(index, torch.int32, 1) if present else None


def _table(rows: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Any stream may read it: the copy waits for the device, and the callers cache it for good."""
    return torch.tensor(rows, dtype=dtype, device="cpu").to(device)


@functools.cache
def _moduli(device: torch.device) -> Tensor:
    return _table(MODULI, torch.int32, device)


@functools.cache
def _limb_residues(count: int, limbs: int, inverted: bool, device: torch.device) -> Tensor:
    def row(modulus: int, factor: int) -> list[float]:
        residues = [(factor << LIMB_BITS * i) % modulus for i in range(limbs)]
        return [modulus, 1 / modulus, *(r - modulus * (2 * r > modulus) for r in residues)]

    return _table(list(map(row, MODULI, moduli.inverses(count) if inverted else [1] * count)), torch.float32, device)


@functools.cache
def _terms(count: int, digits: int, device: torch.device) -> Tensor:
    reciprocals = [struct.unpack("i", struct.pack("f", 1 / modulus))[0] for modulus in MODULI[:count]]
    pairs = zip([*reciprocals, 0], [*moduli.cofactors(count), moduli.period(count)], strict=True)
    return _table([[first, *moduli.digits(value, DIGIT_BITS, digits)] for first, value in pairs], torch.int32, device)


@_kept
def _surveyor(values: Layout, balanced: bool, reports: bool, device: torch.device) -> Launcher:
    _, height, k = values.shape
    rows, columns = (64, 1024) if INTERPRETED else (4, 256) if values.is_row_major else (16, 64)
    return Launcher(
        ozaki.survey,
        ceil_div(height, rows),
        device,
        values=_bits_of(values),
        balance=_ints(1, balanced),
        norms=_ints(2),
        largest=_ints(3, reports),
        shape=(Size(height), Size(k)),
        BLOCK_M=rows,
        BLOCK_K=columns,
        num_warps=8,
    )


@_kept
def _splitter(values: Layout, balanced: bool, count: int, limbs: int, device: torch.device) -> Launcher:
    (_, height, k), rows = values.shape, 64 if INTERPRETED else 8
    return Launcher(
        ozaki.split,
        ceil_div(height, rows) * ceil_div(k, 128),
        device,
        values=_bits_of(values),
        balance=_ints(1, balanced),
        scaling=(_ints(2), Given(3)),
        residues=Pointer(4, torch.int8),
        moduli=Pointer(5, torch.float32),
        shape=(Size(height), Size(k)),
        count=count,
        BLOCK_M=rows,
        LIMBS=limbs,
    )


def _config_for(target: Target) -> tuple[int, int, int, int]:
    """BLOCK_M, BLOCK_N, BLOCK_K and the stages."""
    if target.capability == 90:
        return 128, 256, 128, 4
    return (128, 128, 128, 3) if target.shared_bytes > 1 << 17 else (128, 128, 64, 3)


@_kept
def _multiplier(count: int, m: int, n: int, k: int, skipped: int, device: torch.device) -> Launcher:
    block_m, block_n, block_k, stages = _config_for(target_of(device))
    programs, tiles = tiling(count, ceil_div(m - skipped, block_m), ceil_div(n, block_n), swizzle=16)
    return Launcher(
        ozaki.multiply,
        programs,
        device,
        a=Pointer(0, torch.int8),
        b=Pointer(1, torch.int8),
        products=Pointer(2, torch.uint8),
        moduli=_ints(3),
        shape=(m, n, ceil_div(k, 128)),
        tiles=tiles,
        skipped=skipped,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        IS_LONG=k > SAFE_TERMS,
        num_warps=8,
        num_stages=stages,
    )


@_kept
def _recombiner(
    count: int, digits: int, out: Layout, addend: Layout | None, negated: bool, device: torch.device
) -> Launcher:
    (_, m, n), rows = out.shape, 64 if INTERPRETED else 4
    return Launcher(
        ozaki.recombine,
        ceil_div(m, rows) * ceil_div(n, 128),
        device,
        products=Pointer(0, torch.uint8),
        terms=_ints(1),
        a=(_ints(2), Given(3)),
        b=(_ints(4), Given(5)),
        out=matrices(6, out),
        addend=matrices(7, addend),
        shape=(m, Size(n)),
        count=count,
        negated=int(negated),
        BLOCK_M=rows,
        DIGITS=digits,
    )


class Emulator:
    def __init__(self, device: torch.device, settings: Settings) -> None:
        self._device = device

    def survey(self, values: Tensor, balance: Tensor | None, largest: Tensor | None = None) -> Tensor:
        norms = torch.empty(values.shape[0], dtype=torch.int32, device=self._device)
        start = _surveyor(plain_layout(values), balance is not None, largest is not None, self._device)
        start(*map(address, (values, balance, norms, largest)))
        return norms

    def split(self, operand: Integers, count: int, inverted: bool, residues: Tensor) -> None:
        values, norms, width, balance = operand
        limbs = _at_least(ceil_div(width + UNIT, LIMB_BITS * UNIT), (3, 5, 8))
        table = _limb_residues(count, limbs, inverted, self._device)
        start = _splitter(plain_layout(values), balance is not None, count, limbs, self._device)
        start(values.data_ptr(), address(balance), norms.data_ptr(), width, residues.data_ptr(), table.data_ptr())

    def multiply(
        self, a: Tensor, b: Tensor, count: int, shape: tuple[int, int, int], products: Tensor, skipped: int = 0
    ) -> None:
        _multiplier(count, *shape, skipped, self._device)(*map(address, (a, b, products, _moduli(self._device))))

    def recombine(
        self, products: Tensor, count: int, a: Integers, b: Integers, out: Tensor, addend: Tensor | None, negated: bool
    ) -> None:
        digits = _at_least(ceil_div(moduli.period(count).bit_length(), DIGIT_BITS), (4, 8, 11))
        added = None if addend is None else plain_layout(addend)
        start = _recombiner(count, digits, plain_layout(out), added, negated, self._device)
        shifts = a.norms.data_ptr(), a.width, b.norms.data_ptr(), b.width
        terms = _terms(count, digits, self._device)
        start(products.data_ptr(), terms.data_ptr(), *shifts, out.data_ptr(), address(addend))
