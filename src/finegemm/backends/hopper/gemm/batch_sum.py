"""A product summed over its batch. Its result is small, so the CTAs divide the sum, and leave slabs to add up."""

import functools
from collections.abc import Iterator

import torch

from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.detours import Copies
from finegemm.backends.hopper.common.sources import divisor, runs, structs
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES, can_map
from finegemm.backends.hopper.gemm import slabs
from finegemm.backends.hopper.gemm.launch import launcher
from finegemm.backends.hopper.gemm.planning import cost, families, planner
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.interface import Product
from finegemm.backends.launches import Declined, Launch, Prepared, Workspace
from finegemm.base.formats import BF16
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.layout import Layout
from finegemm.base.options import Settings

BLOCK_K = 64
# Measured on an H100. Tiles that read the same operands drift apart, so not every second reading finds them in L2.
REREADING, SLAB_BYTES_PER_US = 0.1, 1.8e6


def candidates(
    m: int, n: int, k_steps: int, gpu: device.Device, settings: Settings, divides: bool = True
) -> Iterator[tuple[Problem, Config]]:
    """A Problem's batch is the slabs of partial sums: as many as give each SM one tile."""
    sms = min(settings.num_sms or gpu.sms, gpu.sms)
    for variant in families.BATCH_SUMS:
        fitting = sms // (ceil_div(m, variant.block_m) * ceil_div(n, variant.block_n))
        count = min(max(fitting, 1), k_steps) if divides and not settings.batch_invariant else 1
        problem = Problem(count, m, n, k_steps // count * BLOCK_K, BF16, torch.float32)
        for config in planner.configs(variant, problem, gpu, settings):
            if count > 1 and config.clusters < config.cluster_tiles(problem):
                continue
            if variant.block_m > 64:  # these win long sums, where the memory sets the pace and few stages limit drift
                yield problem, config._replace(stages=planner.FEWEST_STAGES, fetch=2 * LINE_BYTES)
            elif not config.multicast:
                yield problem, config


@functools.lru_cache(256)
def best_config(
    m: int, n: int, k_steps: int, gpu: device.Device, settings: Settings, direct: bool
) -> tuple[Problem, Config]:
    """If `direct`, the result can take the place of a single slab, which leaves nothing to add up."""

    def microseconds(choice: tuple[Problem, Config]) -> float:
        problem, (rows, columns) = choice[0], choice[1].cluster_tile
        reads = (m * ceil_div(n, columns) + n * ceil_div(m, rows)) / (m + n)
        reading = (m + n) * k_steps * LINE_BYTES / gpu.bytes_per_us * (1 + REREADING * reads)
        adding = planner.LAUNCH_US + 4 * problem.batch * m * n / SLAB_BYTES_PER_US
        return max(cost.estimate(*choice, gpu), reading) + (0 if direct and problem.batch == 1 else adding)

    undivided = candidates(m, n, k_steps, gpu, settings, divides=False) if direct else ()
    return min((*candidates(m, n, k_steps, gpu, settings), *undivided), key=microseconds)


def _is_like_a_slab(out: Layout) -> bool:
    return out.dtype == torch.float32 and out.has_aligned_quads and can_map(out)


def launches(job: Product, problem: Problem, chosen: Config, settings: Settings, workspace: Workspace) -> list[Launch]:
    (batch, _, k), shape = job.a.data.shape, (problem.batch, problem.m, round_up(problem.n, 4))
    direct, each = problem.batch == 1 and _is_like_a_slab(job.out), ceil_div(k, BLOCK_K)
    first = job if direct else Product(job.a, job.b, workspace.rows(shape, torch.float32))
    batch_sum = structs().BatchSum(divisor(each), runs(batch * each, problem.batch))
    multiply = Launch(launcher(first, problem, chosen, settings, batch_sum=batch_sum).bind, first.layouts)
    return [multiply] if direct else [multiply, slabs.adding(first.out, job, settings)]


def prepare(job: Product, settings: Settings, workspace: Workspace) -> Prepared | Declined:
    a, b, (_, m, n) = job.a.data, job.b.data, job.out.shape
    k_steps = a.shape[0] * ceil_div(a.shape[2], BLOCK_K)
    if job.a.format != BF16 or 0 in (a.strides[0], b.strides[0]) or max(k_steps, m * n) >> 30:
        return Declined("BF16 operands that are not expanded")
    copies = Copies("matmul", workspace)
    job = job._replace(a=copies.readable("a", job.a, k_major=True), b=copies.readable("b", job.b, k_major=True))
    gpu = device.describe(job.out.device.index)
    problem, chosen = best_config(m, n, k_steps, gpu, settings, _is_like_a_slab(job.out))
    return copies.before(chosen.name, *launches(job, problem, chosen, settings, workspace))
