"""Launches the kernels that take a Mixture-of-Experts layer's tokens to their experts, and back."""

import functools
from typing import Any

import torch

from finegemm.backends.hopper.common import device, sources
from finegemm.backends.hopper.common.device import LARGEST_CLUSTER
from finegemm.backends.hopper.common.sources import SHORT_NAMES, divisor, matrices, structs, type_code
from finegemm.backends.interface import Groups, Moe
from finegemm.backends.launches import Launch
from finegemm.base.groups import MOST_GROUPS
from finegemm.base.integers import ceil_div
from finegemm.base.layout import ALIGNMENT, Layout
from finegemm.base.operand import Operand
from finegemm.base.options import Settings
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher

THREADS = 128  # of the kernels that have a vector of a token in each


@functools.cache
def sort_program() -> Program:
    constants = {"THREADS": MOST_GROUPS, "MOST_CTAS": LARGEST_CLUSTER}
    return sources.program("moe_sort", "moe/sort.cu", "SortParams", constants)


@functools.cache
def permute_program() -> Program:
    return sources.program("moe_permute", "moe/permute.cu", "PermuteParams", {"THREADS": THREADS})


@functools.cache
def combine_program(dtype: torch.dtype) -> Program:
    constants = {"THREADS": THREADS, "RESULT_TYPE": type_code(dtype)}
    return sources.program(f"moe_combine_{SHORT_NAMES[dtype]}", "moe/combine.cu", "CombineParams", constants)


def every_program() -> list[Program]:
    return [sort_program(), permute_program(), *map(combine_program, (torch.bfloat16, torch.float16))]


def sorting(job: Moe, ends: Layout, token_of_row: Layout, row_of_slot: Layout, settings: Settings) -> Launch:
    _, tokens, top_k = job.ids.shape
    ctas = min(ceil_div(tokens * top_k, MOST_GROUPS), device.describe(job.out.device.index).largest_cluster)
    blank = structs().SortParams(
        ids=matrices(job.ids),
        top_k=divisor(top_k),
        is_int64=job.ids.dtype == torch.int64,
        experts=job.down.data.shape[0],
        slots=tokens * top_k,
        triggers_pdl=settings.pdl_trigger,
    )

    def parameter(*addresses: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.ids.data, p.ends, p.token_of_row, p.row_of_slot = addresses
        return p

    geometry = Geometry((ctas, 1, 1), MOST_GROUPS, cluster=(ctas, 1, 1), pdl=settings.overlap)
    launcher = Launcher(sort_program(), job.out.device.index, geometry, parameter)
    return Launch(launcher.bind, (job.ids, ends, token_of_row, row_of_slot))


def permuting(job: Moe, x: Operand, out: Operand, row_of_slot: Layout, settings: Settings) -> Launch:
    """The rows of both operands are whole vectors."""
    (_, tokens, columns), layouts = x.shape, (*x.layouts, *out.layouts)
    vectors = ceil_div(columns * x.data.dtype.itemsize, ALIGNMENT)
    blank = structs().PermuteParams(
        *map(matrices, layouts),
        ctas_per_token=divisor(ctas_per_token := ceil_div(vectors, THREADS)),
        top_k=job.ids.shape[2],
        vectors=vectors,
        scale_blocks=x.scales.shape[2] if x.scales else 0,
        row_shift=x.format.block[0].bit_length() - 1,
        triggers_pdl=settings.pdl_trigger,
    )

    def parameter(*addresses: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.x.data, p.x_scales.data, p.out.data, p.out_scales.data, p.row_of_slot = addresses
        return p

    geometry = Geometry((tokens * ctas_per_token, 1, 1), THREADS, pdl=settings.overlap)
    return Launch(Launcher(permute_program(), job.out.device.index, geometry, parameter).bind, (*layouts, row_of_slot))


def combining(job: Moe, results: Layout, groups: Groups, row_of_slot: Layout | None, settings: Settings) -> Launch:
    _, tokens, columns = job.out.shape
    ctas_per_token = ceil_div(columns, 8 * THREADS)
    blank = structs().CombineParams(
        results=matrices(results),
        weights=matrices(job.weights),
        out=matrices(job.out),
        slots=sources.groups(groups),
        ctas_per_token=divisor(ctas_per_token),
        top_k=job.ids.shape[2],
        columns=columns,
        weight_type=type_code(job.weights.dtype),
        out_type=type_code(job.out.dtype),
        out_vectors=job.out.has_aligned_quads,
        triggers_pdl=settings.pdl_trigger,
    )

    def parameter(*addresses: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.results.data, p.slots.data, p.row_of_slot, p.weights.data, p.out.data = addresses
        return p

    geometry = Geometry((tokens * ctas_per_token, 1, 1), THREADS, pdl=settings.overlap)
    launcher = Launcher(combine_program(results.dtype), job.out.device.index, geometry, parameter)
    return Launch(launcher.bind, (results, groups.entries, row_of_slot, job.weights, job.out))
