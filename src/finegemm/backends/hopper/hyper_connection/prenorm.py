"""Plans and launches the hyper-connection product."""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from finegemm.backends.hopper.common import device, sources, tensor_maps
from finegemm.backends.hopper.common.detours import declined
from finegemm.backends.hopper.common.device import LARGEST_CLUSTER, SHARED_BYTES, Device
from finegemm.backends.hopper.common.sources import matrices, structs
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.interface import Prenorm, Prepared
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.options import Settings
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher

ROWS, BLOCK_K, STAGES = 64, 64, 2
WIDTHS = 8, 16, 24, 32
INVARIANT_ROWS = 2048  # batch_invariant plans every call as if it had this many


def _warp_bytes(width: int) -> int:
    return STAGES * ((ROWS + 2 * width) * LINE_BYTES + 8)


def _warps(width: int) -> int:
    return min(SHARED_BYTES // _warp_bytes(width), 8)


@functools.cache
def program(width: int) -> Program:
    constants = {
        "ROWS": ROWS,
        "COLUMNS": width,
        "WARPS": _warps(width),
        "STAGES": STAGES,
        "MOST_BLOCKS": LARGEST_CLUSTER,
        "SHARED_BYTES": SHARED_BYTES,
    }
    return sources.program(f"gemm_tf32_prenorm_{width}", "hyper_connection/prenorm.cu", "PrenormParams", constants)


class Plan(NamedTuple):
    tile_rows: int
    blocks: int  # of a cluster
    splits: int  # those of the caller's that get any work


def microseconds(plan: Plan, rows: int, k_blocks: int, gpu: Device) -> float:
    """Apart from the launch, and as if only a multiprocessor's own loads took time. The rates are an H100's."""
    waves = ceil_div(ceil_div(rows, plan.tile_rows) * plan.splits, gpu.clusters[plan.blocks - 1])
    loading = ceil_div(k_blocks, plan.blocks * plan.splits) * (plan.tile_rows + 48) * 0.0016
    return waves * (1.5 + 0.02 * plan.tile_rows + 0.8 * (plan.blocks > 1) + loading)


@functools.lru_cache(1024)
def plan(rows: int, k_blocks: int, splits: int, gpu: Device) -> Plan:
    choices = itertools.product((ROWS, 32, 16), range(1, gpu.largest_cluster + 1), range(1, min(splits, gpu.sms) + 1))
    return min(map(Plan._make, choices), key=lambda choice: microseconds(choice, rows, k_blocks, gpu))


def launcher(job: Prenorm, chosen: Plan, settings: Settings) -> Launcher:
    """Call it with the addresses of the job's tensors."""
    (splits, rows, columns), width = job.out.shape, round_up(job.out.shape[2], 8)
    blank = structs().PrenormParams(
        out=matrices(job.out),
        squares=matrices(job.squares),
        runs=sources.runs(ceil_div(job.a.shape[2], BLOCK_K), chosen.blocks * chosen.splits),
        rows=rows,
        tile_rows=chosen.tile_rows,
        columns=columns,
        splits=splits,
        out_vectors=job.out.has_aligned_quads,
        next_may_start=settings.next_may_start,
    )
    fill_a_maps, b_map = tensor_maps.maps(job.a, chosen.tile_rows, k_major=True), tensor_maps.encoder(job.b, columns)

    def parameter(a: int, b: int, out: int, squares: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.b_map, p.out.data, p.squares.data = b_map(b), out, squares
        fill_a_maps(p.a_maps, a)
        return p

    grid = ceil_div(rows, chosen.tile_rows), chosen.blocks, chosen.splits
    geometry = Geometry(grid, 32 * _warps(width), SHARED_BYTES, (1, chosen.blocks, 1), settings.overlap)
    return Launcher(program(width), job.device.index, geometry, parameter)


def prepare(job: Prenorm, settings: Settings) -> Prepared | None:
    (splits, rows, columns), k = job.out.shape, job.a.shape[2]
    if job.a.dtype != torch.bfloat16 or columns > WIDTHS[-1] or not all(map(tensor_maps.can_map, (job.a, job.b))):
        return declined("the hyper-connection product", f"a BF16 a, N up to {WIDTHS[-1]}, and aligned rows")
    planned_rows = INVARIANT_ROWS if settings.batch_invariant else round_up(rows, 16)
    start = launcher(job, plan(planned_rows, ceil_div(k, BLOCK_K), splits, device.describe(job.device.index)), settings)

    def run(a: Tensor, b: Tensor, out: Tensor, squares: Tensor) -> None:
        start(a.data_ptr(), b.data_ptr(), out.data_ptr(), squares.data_ptr())

    return Prepared(program(round_up(columns, 8)).name, run, start)
