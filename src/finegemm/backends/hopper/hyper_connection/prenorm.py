"""Chooses a config for the hyper-connection product, and launches it."""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from finegemm.backends.hopper.common import device, sources, tensor_maps
from finegemm.backends.hopper.common.device import LARGEST_CLUSTER, SHARED_BYTES, Device
from finegemm.backends.hopper.common.sources import matrices, structs
from finegemm.backends.interface import Prenorm
from finegemm.backends.launches import Declined, Launch, Prepared, Workspace
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.options import Settings
from finegemm.jit.compiler import Program
from finegemm.jit.driver import Geometry, Launcher

MOST_BLOCK_M, BLOCK_K, STAGES = 64, 64, 2
BLOCK_NS = 8, 16, 24, 32
INVARIANT_ROWS = 2048  # batch_invariant chooses every call's config as if it had this many


def _warp_bytes(block_n: int) -> int:
    return STAGES * ((MOST_BLOCK_M + 2 * block_n) * tensor_maps.LINE_BYTES + 8)


def _warps(block_n: int) -> int:
    return min(SHARED_BYTES // _warp_bytes(block_n), 8)


@functools.cache
def program(block_n: int) -> Program:
    constants = {
        "MOST_BLOCK_M": MOST_BLOCK_M,
        "BLOCK_N": block_n,
        "WARPS": _warps(block_n),
        "STAGES": STAGES,
        "MOST_CTAS": LARGEST_CLUSTER,
        "SHARED_BYTES": SHARED_BYTES,
    }
    return sources.program(f"gemm_tf32_prenorm_{block_n}", "hyper_connection/prenorm.cu", "PrenormParams", constants)


class Config(NamedTuple):
    block_m: int
    ctas: int  # of a cluster
    splits: int  # those of the caller's that get any work


def microseconds(config: Config, rows: int, k_steps: int, gpu: Device) -> float:
    """Apart from the launch, and as if only an SM's own loads took time. The rates are an H100's."""
    waves = ceil_div(ceil_div(rows, config.block_m) * config.splits, gpu.clusters[config.ctas - 1])
    loading = ceil_div(k_steps, config.ctas * config.splits) * (config.block_m + 48) * 0.0016
    return waves * (1.5 + 0.02 * config.block_m + 0.8 * (config.ctas > 1) + loading)


@functools.lru_cache(1024)
def best_config(rows: int, k_steps: int, splits: int, gpu: Device) -> Config:
    cluster_sizes, used_splits = range(1, gpu.largest_cluster + 1), range(1, min(splits, gpu.sms) + 1)
    choices = itertools.product((MOST_BLOCK_M, 32, 16), cluster_sizes, used_splits)
    return min(map(Config._make, choices), key=lambda choice: microseconds(choice, rows, k_steps, gpu))


def launcher(job: Prenorm, chosen: Config, settings: Settings) -> Launcher:
    """It takes the addresses of the job's layouts."""
    (splits, rows, columns), block_n = job.out.shape, round_up(job.out.shape[2], 8)
    blank = structs().PrenormParams(
        out=matrices(job.out),
        squares=matrices(job.squares),
        runs=sources.runs(ceil_div(job.a.shape[2], BLOCK_K), chosen.ctas * chosen.splits),
        rows=rows,
        block_m=chosen.block_m,
        columns=columns,
        splits=splits,
        out_vectors=job.out.has_aligned_quads,
        triggers_pdl=settings.pdl_trigger,
    )
    fill_a_maps, b_map = tensor_maps.maps(job.a, chosen.block_m, k_major=True), tensor_maps.encoder(job.b, columns)

    def parameter(a: int, b: int, out: int, squares: int) -> Any:
        p = type(blank).from_buffer_copy(blank)
        p.b_map, p.out.data, p.squares.data = b_map(b), out, squares
        fill_a_maps(p.a_maps, a)
        return p

    grid = ceil_div(rows, chosen.block_m), chosen.ctas, chosen.splits
    geometry = Geometry(grid, 32 * _warps(block_n), SHARED_BYTES, (1, chosen.ctas, 1), settings.overlap)
    return Launcher(program(block_n), job.out.device.index, geometry, parameter)


def prepare(job: Prenorm, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    (splits, rows, columns), k = job.out.shape, job.a.shape[2]
    if job.a.dtype != torch.bfloat16 or columns > BLOCK_NS[-1] or not all(map(tensor_maps.can_map, (job.a, job.b))):
        return Declined(f"a BF16 a, N up to {BLOCK_NS[-1]}, and aligned rows")
    planned_rows = INVARIANT_ROWS if settings.batch_invariant else round_up(rows, 16)
    config = best_config(planned_rows, ceil_div(k, BLOCK_K), splits, device.describe(job.out.device.index))
    return Prepared(program(round_up(columns, 8)).name, [Launch(launcher(job, config, settings).bind, job)])
