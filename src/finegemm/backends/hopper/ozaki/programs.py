"""The Ozaki kernels' programs, their constants, and the config of their GEMM. Nothing here needs a GPU."""

import functools
import itertools
import math
import struct
from typing import Any

import torch

from finegemm.backends.emulator import ALL_ZERO, NOT_FINITE, PRECISIONS, UNIT, WIDEST
from finegemm.backends.hopper.common.device import SHARED_BYTES, Device
from finegemm.backends.hopper.common.sources import SHORT_NAMES, program, structs
from finegemm.backends.hopper.gemm import variants
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.base import moduli
from finegemm.base.formats import BYTES
from finegemm.base.integers import ceil_div
from finegemm.base.moduli import MODULI, MOST_MODULI
from finegemm.jit.compiler import Program

GEMM = variants.Variant(BYTES, 128, 256, torch.uint8, buffers=2, epilogue="residues")


def survey_rows(dtype: torch.dtype) -> int:
    """The rows of a CTA. In a column-major operand they fill a cache line."""
    return 128 // dtype.itemsize


def operand_words(width: int) -> int:
    """The 32-bit words of an operand's integers, with a bit for the sign and one for rounding up."""
    return ceil_div(width + 2 * UNIT, 32 * UNIT)


def product_words(count: int) -> int:
    return max(ceil_div(count, 4), 2)


def _program(name: str, dtype: torch.dtype, suffix: str, **constants: int) -> Program:
    constants |= {"UNIT_BITS": UNIT.bit_length() - 1, "ALL_ZERO": ALL_ZERO, "NOT_FINITE": NOT_FINITE}
    types = "using Real = {}; using Bits = {};".format(
        *(("double", "u64") if dtype.itemsize == 8 else ("float", "u32"))
    )
    kernel = f"ozaki_{name}_{SHORT_NAMES[dtype]}{suffix}"
    return program(kernel, f"ozaki/{name}.cu", f"{name.title()}Params", constants, types)


@functools.cache
def survey_program(dtype: torch.dtype, balanced: bool) -> Program:
    return _program("survey", dtype, "_balanced" * balanced, ROWS=survey_rows(dtype), BALANCED=balanced)


@functools.cache
def split_program(dtype: torch.dtype, words: int) -> Program:
    return _program("split", dtype, f"_{32 * words}", WORDS=words)


@functools.cache
def recombine_program(dtype: torch.dtype, words: int) -> Program:
    return _program("recombine", dtype, f"_{32 * words}", WORDS=words)


def every_program() -> list[Program]:
    return [
        variants.program(GEMM),
        *itertools.starmap(survey_program, itertools.product(PRECISIONS, (False, True))),
        *itertools.starmap(split_program, itertools.product(PRECISIONS, range(1, operand_words(WIDEST) + 1))),
        *itertools.starmap(recombine_program, itertools.product(PRECISIONS, range(2, product_words(MOST_MODULI) + 1))),
    ]


def _reciprocal_above(modulus: int) -> float:
    """The least FP32 value that is no less than 1 / modulus."""
    fraction, exponent = math.frexp(1 / modulus)
    return math.ldexp(math.ceil(fraction * 2**24), exponent - 24)


@functools.cache
def moduli_table(count: int, words: int, inverted: bool) -> Any:
    """The Modulus structs for integers of that many words, which are offset by half their range."""
    table = (structs().Modulus * 24)()
    for entry, modulus, factor in zip(table, MODULI, moduli.inverses(count) if inverted else [1] * count, strict=False):
        entry.weights[:] = struct.unpack("<3I", bytes(factor * 256**i % modulus for i in range(12)))
        entry.offset = -factor * 2 ** (32 * words - 1) % modulus
        entry.value, entry.reciprocal = modulus, _reciprocal_above(modulus)
    return table


@functools.cache
def recombine_constants(count: int) -> Any:
    """A RecombineParams with all that follows from the moduli."""
    p = structs().RecombineParams(count=count)
    period, words = moduli.period(count), len(p.minus_period)
    p.minus_period[:] = moduli.digits(-period, 32, words)
    padded = *MODULI[:count], 1
    for pair, first, second in zip(p.pairs, padded[:count:2], padded[1::2], strict=False):
        pair.others = first << 16 | second
        pair.reciprocal = round(2**27 / (first * second))
        pair.cofactor[:] = moduli.digits(period // (first * second), 32, words)
    return p


def best_config(problem: Problem, device: Device, num_sms: int) -> Config:
    """Pairs of CTAs multicast the wider operand, unless that would leave many of their tiles empty."""
    sms, tile_rows = min(num_sms or device.sms, device.sms), ceil_div(problem.m, GEMM.block_m)
    pairs = sms > 1 and (tile_rows % 2 == 0 or tile_rows > 16)
    config = Config(GEMM, multicast="b", swizzle=8) if pairs else Config(GEMM)  # the tiles in flight then form a square
    room = min(device.clusters[config.multicast_ctas - 1], sms // config.multicast_ctas)
    clusters = min(config.cluster_tiles(problem), room)
    return config._replace(clusters=clusters, stages=GEMM.stages_within(SHARED_BYTES, 1))
