"""Runs a variant of Hopper's dense GEMM in the configs that the planner may give it."""

from support import assert_right, assert_surroundings_untouched, blank, planner_as_call, product_of, same_bits

from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.gemm import dense, launch
from finegemm.backends.hopper.gemm.planning import planner
from finegemm.base.options import Settings


def assert_helpers_fit(config, problem):
    if config.helpers:
        tiles = config.last_wave(problem)
        assert config.variant.has_stream_k
        assert (config.splits, config.borrows) == (1, False)
        assert 0 < config.helped < config.k_steps(problem)
        assert config.helpers <= min(config.clusters - tiles, tiles * config.helped, planner.MOST_HELPERS * tiles)


def configs_of(variant, job, counts_of_sms=(0,)):
    problem, gpu = dense.problem_of(job), device.describe(0)
    configs = {c for sms in counts_of_sms for c in planner.configs(variant, problem, gpu, Settings(num_sms=sms))}
    return sorted(configs, key=lambda config: config[1:])


def launcher_of(config, accumulate=False):
    """It takes a, b, out and any bias."""

    def add(plan, *values):
        job = product_of(*values, accumulate=accumulate)
        plan.add(launch.launch_of(job, dense.problem_of(job), config, Settings(), plan.workspace))

    return planner_as_call(add)


def assert_right_in_every_kind_of_launch(variant, a, b, bias, dtype, accumulate=False):
    """Under num_sms a cluster has several tiles, and a helper may take K steps off several."""
    shape, unsplit = (a.shape[0], b.shape[1]), None
    job = product_of(a, b, blank(shape, dtype, a.device), bias, accumulate)
    configs = configs_of(variant, job, (0, 2, 5, 7) if variant.has_stream_k else (0, 2))
    assert {bool(config.helpers) for config in configs} == {False, variant.has_stream_k}
    for config in configs:
        out = blank(shape, dtype, a.device)
        before = out.fill_(3).clone() if accumulate else None
        launcher_of(config, accumulate)(a, b, out, bias)
        assert_right(out, a, b, bias, before)
        assert_surroundings_untouched(out)
        if config.splits == 1 and not config.helpers:
            unsplit = out if unsplit is None else unsplit
            assert same_bits(out, unsplit)
