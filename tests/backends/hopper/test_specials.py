"""The Hopper back end's configs for special jobs, and each of their kernels on a small case."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    FP32,
    H100,
    assert_right,
    assert_surroundings_untouched,
    blank,
    operand,
    operands,
    planned,
    product_of,
)

from finegemm import reference
from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.sources import divisor, structs
from finegemm.backends.hopper.gemm import batch_sum, dense, launch
from finegemm.backends.hopper.gemm.planning import families, planner
from finegemm.backends.hopper.hyper_connection import prenorm
from finegemm.backends.interface import Gaps, Prenorm
from finegemm.base.layout import plain_layout
from finegemm.base.options import Settings
from finegemm.base.quantized import stored
from finegemm.jit.driver import address

SIZES = st.integers(1, 300) | st.integers(1, 1 << 15)


@given(
    SIZES,
    SIZES,
    SIZES,
    st.builds(Settings, batch_invariant=st.booleans(), num_sms=st.sampled_from([0, 1, 7])),
    st.booleans(),
)
def test_every_cta_of_a_batch_sum_has_work(m, n, k_steps, settings, direct):
    problem, config = batch_sum.best_config(m, n, k_steps, H100, settings, direct)
    assert 1 <= problem.batch * config.splits <= (1 if settings.batch_invariant else k_steps)
    assert config.clusters * config.splits * config.multicast_ctas <= (settings.num_sms or 2 * H100.sms)


@given(SIZES, SIZES, st.integers(1, 200))
def test_the_hyper_connection_product_keeps_to_its_splits(rows, k_steps, splits):
    config = prenorm.best_config(rows, k_steps, splits, H100)
    assert 1 <= config.splits <= splits
    assert rows > 1024 or k_steps < 1000 or config.ctas * config.splits >= 4


@pytest.mark.memcheck
@pytest.mark.parametrize("variant", families.GAPPED, ids=lambda variant: variant.name)
def test_gaps(hopper, variant):
    (a, b), parts = operands("fp8", 277, 3 * 192, 400, hopper), (128, 24, 64)
    job = product_of(a, b, blank((277, 3 * sum(parts)), BF16, hopper), gaps=Gaps(*parts))
    problem, gaps = dense.problem_of(job), structs().Gaps(divisor(192), 64, 24)
    for config in planner.configs(variant, problem, device.describe(0), Settings(num_sms=4)):
        out = blank((277, 3 * sum(parts)), BF16, hopper)
        launch.launcher(job, problem, config, Settings(), gaps=gaps)(*map(address, (*stored(a), *stored(b), out, None)))
        assert_right(reference.without_middles(out, parts), a, b)
        assert out.isnan().sum() == 277 * 3 * 24
        assert_surroundings_untouched(out)


@pytest.mark.memcheck
@pytest.mark.parametrize("variant", families.BATCH_SUMS, ids=lambda variant: variant.name)
def test_batch_sums(hopper, variant):
    a, b = operand((37, 150, 136), BF16, hopper), operand((37, 261, 136), BF16, hopper)
    expected, choices = reference.batch_sum(a, b), batch_sum.candidates(150, 261, 111, device.describe(0), Settings())
    for problem, config in [choice for choice in choices if choice[1].variant == variant]:
        out = blank((150, 261), FP32, hopper)

        def add_launches(plan, a, b, out, problem=problem, config=config):
            for each in batch_sum.launches(product_of(a, b.mT, out), problem, config, Settings(), plan.workspace):
                plan.add(each)

        planned(add_launches, a, b, out)
        assert expected.worst_error(out) <= 1
        assert_surroundings_untouched(out)


@pytest.mark.memcheck
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("variant", families.BATCH_SUMS, ids=lambda variant: variant.name)
def test_undivided_batch_sums(hopper, variant, adds):
    a, b = operand((3, 150, 136), BF16, hopper), operand((3, 260, 136), BF16, hopper)
    expected = reference.batch_sum(a, b, *[torch.ones((), device=hopper)] * adds)
    choices = batch_sum.candidates(150, 260, 9, device.describe(0), Settings(), divides=False)
    for problem, config in [choice for choice in choices if choice[1].variant == variant]:
        out = blank((150, 260), FP32, hopper).fill_(1)

        def add_launch(plan, a, b, out, problem=problem, config=config):
            job = product_of(a, b.mT, out, accumulate=adds)
            (only,) = batch_sum.launches(job, problem, config, Settings(), plan.workspace)
            plan.add(only)

        planned(add_launch, a, b, out)
        assert expected.worst_error(out) <= 1
        assert_surroundings_untouched(out)


@pytest.mark.memcheck
@pytest.mark.parametrize("block_n", prenorm.BLOCK_NS)
def test_hyper_connection(hopper, block_n):
    a, b = operand((137, 2600), BF16, hopper), operand((block_n - 1, 2600), FP32, hopper)
    for config in (64, 1, 1), (32, 2, 3), (16, 5, 1), (64, 8, 7):
        out, squares = torch.full((7, 137, len(b)), torch.nan, device=hopper), blank((7, 137, 1), FP32, hopper)
        job = Prenorm(*map(plain_layout, (a, b, out, squares)))
        prenorm.launcher(job, prenorm.Config(*config), Settings())(*map(address, (a, b, out, squares)))
        for expected, result in zip(reference.prenorm(a, b), (out.sum(0), squares.sum((0, 2))), strict=True):
            assert expected.worst_error(result) <= 1
