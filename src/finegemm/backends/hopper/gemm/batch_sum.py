"""A product summed over its batch. Its result is small, so the CTAs divide the sum, and leave slabs to add up."""

import functools
from collections.abc import Callable, Iterator

import torch

from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.detours import declined
from finegemm.backends.hopper.common.sources import divisor, runs, structs
from finegemm.backends.hopper.common.tensor_maps import LINE_BYTES
from finegemm.backends.hopper.gemm import slabs
from finegemm.backends.hopper.gemm.dense import on_readable_operands
from finegemm.backends.hopper.gemm.launch import launcher
from finegemm.backends.hopper.gemm.planning import cost, families, planner
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.interface import BatchSum, Prepared, Product
from finegemm.base.integers import ceil_div, round_up
from finegemm.base.layout import Layout
from finegemm.base.options import Settings

BLOCK_K = 64
# Measured on an H100. Tiles that read the same operands drift apart, so not every second reading finds them in L2.
REREADING, SLAB_BYTES_PER_US = 0.1, 1.8e6


def candidates(
    m: int, n: int, k_steps: int, gpu: device.Device, settings: Settings
) -> Iterator[tuple[Problem, Config]]:
    """A Problem's batch is the slabs of partial sums: as many as give each SM one tile."""
    sms = min(settings.num_sms or gpu.sms, gpu.sms)
    for variant in families.BATCH_SUMS:
        fitting = sms // (ceil_div(m, variant.block_m) * ceil_div(n, variant.block_n))
        count = 1 if settings.batch_invariant else min(max(fitting, 1), k_steps)
        problem = Problem(count, m, n, k_steps // count * BLOCK_K, torch.bfloat16, torch.float32)
        for config in planner.configs(variant, problem, gpu, settings):
            if count > 1 and config.clusters < config.cluster_tiles(problem):
                continue
            if variant.block_m > 64:  # these win long sums, where the memory sets the pace and few stages limit drift
                yield problem, config._replace(stages=planner.FEWEST_STAGES, fetch=2 * LINE_BYTES)
            elif not config.multicast:
                yield problem, config


@functools.lru_cache(256)
def best_config(m: int, n: int, k_steps: int, gpu: device.Device, settings: Settings) -> tuple[Problem, Config]:
    def microseconds(choice: tuple[Problem, Config]) -> float:
        problem, (rows, columns) = choice[0], choice[1].cluster_tile
        reads = (m * ceil_div(n, columns) + n * ceil_div(m, rows)) / (m + n)
        reading = (m + n) * k_steps * LINE_BYTES / gpu.bytes_per_us * (1 + REREADING * reads)
        return max(cost.estimate(*choice, gpu), reading) + 4 * problem.batch * m * n / SLAB_BYTES_PER_US

    return min(candidates(m, n, k_steps, gpu, settings), key=microseconds)


def launchers(job: Product, problem: Problem, chosen: Config, settings: Settings) -> Callable[..., None]:
    """Call it as a dense launcher."""
    batch, _, k = job.a.data.shape
    shape = problem.batch, problem.m, round_up(problem.n, 4)
    partial_sums, each = Layout(shape, (shape[1] * shape[2], shape[2], 1), torch.float32), ceil_div(k, BLOCK_K)
    slab_runs = runs(batch * each, problem.batch)
    first = job._replace(out=partial_sums, accumulate=False)
    multiply = launcher(first, problem, chosen, settings, batch_sum=structs().BatchSum(divisor(each), slab_runs))
    add = slabs.adder(partial_sums, job, settings)

    def launch(a: int, a_scales: int, b: int, b_scales: int, out: int, bias: int) -> None:
        memory = torch.empty(shape, dtype=torch.float32, device=job.device)
        multiply(a, 0, b, 0, memory.data_ptr(), 0)
        add(memory.data_ptr(), out)

    return launch


def prepare(job: BatchSum, settings: Settings) -> Prepared | None:
    a, b, (_, m, n) = job.product.a.data, job.product.b.data, job.product.out.shape
    k_steps = a.shape[0] * ceil_div(a.shape[2], BLOCK_K)
    if a.dtype != torch.bfloat16 or (a.shape[0] > 1 and 0 in (a.strides[0], b.strides[0])) or max(k_steps, m * n) >> 30:
        return declined("a sum over the batch", "BF16 operands that are not expanded")

    def prepare_readable(product: Product) -> tuple[str, Callable[..., None]]:
        problem, chosen = best_config(m, n, k_steps, device.describe(product.device.index), settings)
        return chosen.name, launchers(product, problem, chosen, settings)

    return on_readable_operands(job.product, prepare_readable, k_major=True)
