"""From a grouped product's shape to a config. The groups' sizes are unknown here, so a config must suit any."""

from finegemm.backends.hopper.common.device import SHARED_BYTES, Device
from finegemm.backends.hopper.gemm.planning import families
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.hopper.gemm.variants import Grouping, Variant
from finegemm.backends.interface import Groups
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings

# Two CTAs that multicast the weights load the least, and stream a small group's weights in the finest pieces. But they
# take its rows 128 at a time, and at these mean sizes many groups end just past a multiple of that.
AWKWARD_ROWS = range(208, 768)


def tiles_across(config: Config, problem: Problem) -> int:
    # A gated tile has a gate column and an up column for each of the result's.
    return ceil_div(problem.n * (1 + (problem.epilogue == "swiglu")), config.cluster_tile[1])


def _most_cluster_tiles(config: Config, problem: Problem, groups: Groups) -> int:
    down = ceil_div(problem.m, config.cluster_tile[0])
    if groups.form != "counts" and config.variant.grouping != "k":
        return min(down + groups.number, problem.m) * tiles_across(config, problem)
    return groups.number * down * tiles_across(config, problem)


def config_of(variant: Variant, multicast: str, problem: Problem, groups: Groups, gpu: Device, num_sms: int) -> Config:
    outline = Config(variant, multicast=multicast, stages=variant.stages_within(SHARED_BYTES, 1))
    room = min(gpu.clusters[outline.multicast_ctas - 1], (num_sms or gpu.sms) // outline.multicast_ctas)
    return outline._replace(clusters=min(room, _most_cluster_tiles(outline, problem, groups)))


def _multicast_operand(variant: Variant, problem: Problem, groups: Groups) -> str:
    awkward = groups.form != "counts" and problem.m // groups.number in AWKWARD_ROWS
    if variant.grouping != "k" and not awkward:
        return "b"
    # Gathered rows cannot be multicast.
    return "a" if variant.prologue != "gather" and problem.n > variant.block_n else ""


def best_config(grouping: Grouping, problem: Problem, groups: Groups, device: Device, settings: Settings) -> Config:
    tma_dtype = problem.out_dtype if problem.tma_store else None
    variant = families.grouped_variant(grouping, problem.format, tma_dtype, problem.b_k_major, problem.epilogue)
    multicast = "" if settings.num_sms == 1 else _multicast_operand(variant, problem, groups)
    return config_of(variant, multicast, problem, groups, device, settings.num_sms)
