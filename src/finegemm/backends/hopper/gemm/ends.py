"""The ends that a dense kernel fuses: those of prologue/resident.cuh and of epilogue/residual.cuh."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

from finegemm.backends.hopper.common.device import SHARED_BYTES, shared_bytes_of
from finegemm.backends.hopper.common.sources import divisor, structs
from finegemm.backends.hopper.gemm.planning import families, planner
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.hopper.gemm.variants import LoadFusion
from finegemm.backends.interface import Product
from finegemm.backends.launches import Declined, Prepared, Workspace
from finegemm.base.formats import ROW_BLOCK, WHOLE
from finegemm.base.integers import ceil_div
from finegemm.base.layout import Layout
from finegemm.base.options import Settings

PIECE = 32  # values of a lane
MOST_VALUES = 12 << 10  # that each CTA goes through, in all passes. More take longer than a kernel of their own
OF_SPANS_BYTES = 2 * 32 * 4  # of a row
APART = Declined("a few aligned rows of 16 bits", is_slow=False)
_PROLOGUES: dict[tuple[int, int], LoadFusion] = {ROW_BLOCK: "quantize", (1, WHOLE): "quantize by row"}

Prepare = Callable[[Product, Settings, Workspace], Prepared | Declined]


def _can_stage(job: Product) -> bool:
    x, norm = job.a.data, job.prologue.norm
    (batch, _, columns), weight = x.shape, norm.weight if norm else x
    is_usual = x.dtype.itemsize == 2 and weight.dtype == x.dtype and x.has_aligned_rows() and weight.has_aligned_rows()
    return is_usual and batch == 1 and columns % PIECE == 0


def _is_in_pairs(x: Layout) -> bool:
    return x.dtype.itemsize == 2 and x.has_aligned_rows(4) and x.shape[2] % 2 == 0 and x.byte_strides[1] < 2**32


def _guarded(prepare: Prepare, job: Product, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    if any(job.prologue) and not _can_stage(job):
        return APART
    if job.epilogue.residual and not _is_in_pairs(job.epilogue.residual):
        return Declined("a residual in aligned pairs of 16 bits", is_slow=False, takes_out="residual")
    return prepare(job, settings, workspace)


def kinds(meeting: str, prepare: Prepare) -> dict[str, Prepare]:
    """Those of the dense products whose operands meet like that, with any of these ends."""
    words = itertools.product(["product"], ("", "quantize"), ("", "norm"), ("", "residual"), [meeting])
    return {" with ".join(filter(None, kind)): partial(_guarded, prepare) for kind in words}


def with_prologue(job: Product, problem: Problem, plain: Config) -> tuple[Config, Any] | None:
    """From the config for a ready operand, which fixes the order of summation. Also gives the struct Tokens."""
    x, format, norm = job.a.data, job.prologue.quantize, job.prologue.norm
    prologue = _PROLOGUES.get(format.block, "") if format else "norm"
    variant = plain.variant._replace(prologue=prologue, x_dtype=x.dtype)
    if plain.helpers or problem.m > variant.block_n or variant not in families.with_prologues([plain.variant]):
        return None
    steps = ceil_div(plain.k_steps(problem), plain.splits)
    passes = 1 + bool(norm) + (prologue == "quantize by row")  # all but the last are over whole rows
    staged = problem.k if passes > 1 else steps * variant.block_k
    parts = steps * variant.resident_step_bytes, problem.m * OF_SPANS_BYTES, (problem.m + bool(norm)) * 2 * staged
    # A kernel that left room for a second CTA still must.
    is_small = plain.variant.shared_bytes(plain.stages, plain.splits) <= shared_bytes_of(2) and not variant.decoder
    stages = variant.stages_within((shared_bytes_of(2) if is_small else SHARED_BYTES) - sum(parts), plain.splits)
    most = MOST_VALUES // 2 if variant.decoder else MOST_VALUES  # a 4-bit model 4096 wide is 3% faster apart
    if problem.m * staged * passes > most or stages < planner.FEWEST_STAGES:
        return None
    _, of_spans, first_staged, _ = itertools.accumulate(parts, initial=variant.shared_bytes(stages, plain.splits))
    tokens = structs().Tokens(
        row_stride=x.byte_strides[1],
        rows=divisor(problem.m),
        columns=problem.k,
        power_of_two=bool(format and format.power_of_two),
        eps=norm.eps if norm else 0,
        of_spans=of_spans,
        staged=first_staged,
        staged_bytes=2 * staged,
    )
    return plain._replace(variant=variant, stages=stages, prologue_bytes=sum(parts)), tokens
