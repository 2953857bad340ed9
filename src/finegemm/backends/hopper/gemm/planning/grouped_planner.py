"""From a grouped product's shape to a config. The groups' sizes are unknown here, so a config must suit any."""

import torch

from finegemm.backends.hopper.common.device import SHARED_BYTES, Device
from finegemm.backends.hopper.gemm.planning import families
from finegemm.backends.hopper.gemm.planning.config import Config, Problem
from finegemm.backends.hopper.gemm.planning.planner import can_widen
from finegemm.backends.hopper.gemm.variants import Grouping, Variant
from finegemm.backends.interface import Groups
from finegemm.base.integers import ceil_div
from finegemm.base.options import Settings

# Two CTAs that multicast the weights load the least, and stream a small group's weights in the finest pieces. But they
# take its rows 128 at a time, and at these mean sizes many groups end just past a multiple of that.
AWKWARD_ROWS = range(208, 768)
USUAL_COUNT = 48  # groups with counts serve decoding, and are seldom near their room
DECODING_TOKENS = 64  # decoding a weight takes about as long as multiplying it by so many


def tiles_across(config: Config, problem: Problem) -> int:
    # A gated tile has a gate column and an up column for each of the result's.
    return ceil_div(problem.n * (1 + (problem.epilogue == "gated")), config.result_tile[1])


def _most_cluster_tiles(config: Config, problem: Problem, groups: Groups) -> int:
    down = ceil_div(problem.m, config.result_tile[0])
    if groups.form == "counts" or config.variant.grouping == "k":
        down *= groups.number
    elif groups.form == "slots":  # several may have one expert
        down = problem.m
    elif groups.alignment % config.result_tile[0]:  # each group may end in a tile that is partly empty
        down = min(down + groups.number, problem.m)
    return down * tiles_across(config, problem)


def config_of(variant: Variant, multicast: str, problem: Problem, groups: Groups, gpu: Device, num_sms: int) -> Config:
    outline = Config(variant, multicast=multicast, stages=variant.stages_within(SHARED_BYTES, 1))
    room = min(gpu.clusters[outline.multicast_ctas - 1], (num_sms or gpu.sms) // outline.multicast_ctas)
    return outline._replace(clusters=min(room, _most_cluster_tiles(outline, problem, groups)))


def _multicast_operand(variant: Variant, problem: Problem, groups: Groups) -> str:
    awkward = groups.form != "counts" and problem.m // groups.number in AWKWARD_ROWS
    if groups.form == "slots" and variant.prologue == "gather":  # it leaves SMs on which the second product can start
        return ""
    if variant.grouping != "k" and not awkward:
        return "b"
    # Gathered rows cannot be multicast.
    return "a" if variant.prologue != "gather" and problem.n > variant.block_n else ""


def widening_variant(problem: Problem, groups: Groups, sms: int, batch_invariant: bool) -> Variant:
    """The quickest that holds most groups whole, if the rows were dealt at random."""
    mean = problem.m / groups.number
    rows = min(problem.m, USUAL_COUNT if groups.form == "counts" else mean + 2 * mean**0.5 + 2)
    busy = groups.number if groups.form == "counts" else min(groups.number, problem.m)

    def duration(variant: Variant) -> int:
        waves = ceil_div(busy * tiles_across(Config(variant), problem), sms)
        return waves * variant.block_m * (DECODING_TOKENS + variant.block_n)

    family = families.grouped_widening(problem.decoder, problem.format, problem.epilogue)
    fitting = [variant for variant in family if can_widen(variant, problem, batch_invariant)]
    return min((variant for variant in fitting if variant.block_n >= rows), key=duration, default=fitting[-1])


def best_config(grouping: Grouping, problem: Problem, groups: Groups, device: Device, settings: Settings) -> Config:
    sms = min(settings.num_sms or device.sms, device.sms)
    if problem.decoder:
        variant = widening_variant(problem, groups, sms, settings.batch_invariant)
        return config_of(variant, "", problem, groups, device, settings.num_sms)
    tma_dtype = problem.out_dtype if problem.tma_store else None
    variant = families.grouped_variant(grouping, problem.format, tma_dtype, problem.b_k_major, problem.epilogue)
    multicast = "" if sms == 1 else _multicast_operand(variant, problem, groups)
    is_usual = variant == families.grouped_variant("rows", families.FP8, torch.bfloat16, True, variant.epilogue)
    if is_usual and 2 * _most_cluster_tiles(Config(variant), problem, groups) <= sms:
        variant, multicast = (families.PAIRED_GATED, "a") if variant.epilogue else (families.SMALL_GROUPED, "")
    return config_of(variant, multicast, problem, groups, device, settings.num_sms)
