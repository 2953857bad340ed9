"""The Hopper back end's grouped configs, and each of their kernels on a small case."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    BF16,
    FP8,
    FP16,
    FP32,
    H100,
    assert_grouped_right,
    assert_surroundings_untouched,
    blank,
    grouped_case,
    laid_out,
)

from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.device import SHARED_BYTES
from finegemm.backends.hopper.gemm import grouped
from finegemm.backends.hopper.gemm.planning import families, grouped_planner
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.backends.interface import Groups
from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.jit.driver import address
from finegemm.ops.calls import stored
from finegemm.ops.grouped_mm import describe

SIDES = st.integers(1, 300) | st.integers(1, 1 << 20)


@given(
    grouping=st.sampled_from(["rows", "k", "gated"]),
    sides=st.tuples(SIDES, SIDES, SIDES),
    count=st.integers(1, 1024),
    dtype=st.sampled_from([FP8, BF16, FP16]),
    out_dtype=st.sampled_from([BF16, FP16, FP32]),
    switches=st.tuples(*[st.booleans()] * 4),
    num_sms=st.sampled_from([0, 1, 2, 7, 500]),
)
def test_every_config_can_run_without_a_new_kernel(grouping, sides, count, dtype, out_dtype, switches, num_sms):
    tma_store, cumulative, column_scales, b_k_major = switches
    column_scales = dtype == FP8 and (grouping == "k" or (grouping == "rows" and column_scales))
    b_k_major = dtype == FP8 or grouping == "gated" or (grouping == "rows" and b_k_major)
    problem = Problem(1, *sides, dtype, out_dtype, tma_store, False, column_scales, True, b_k_major)
    form = "ends" if cumulative or grouping != "rows" else "counts"
    groups = Groups(Layout((1, 1, count), (0, 0, 1), torch.int32), form, sides[0], count)
    config = grouped_planner.best_config(grouping, problem, groups, H100, Settings(num_sms=num_sms))
    assert config.variant in families.grouped_variants()
    assert 1 <= config.clusters * config.multicast_ctas <= min(num_sms or 132, 132)
    assert config.stages >= 3
    assert config.variant.shared_bytes(config.stages, 1) <= SHARED_BYTES


@pytest.mark.parametrize(
    "variant", [v for v in families.grouped_variants() if v.grouping != "gated"], ids=lambda variant: variant.name
)
@pytest.mark.memcheck
def test_runs_in_every_kind_of_launch(hopper, variant):
    kind = "wgrad" if variant.column_scales else {FP8: "fp8", BF16: "bf16", FP16: "fp16"}[variant.dtype]
    for form in ["summed"] if variant.grouping == "k" else ["rows", "masked"]:
        a, b, sizes, shape = grouped_case(form, kind, [1, 0, 70, 150, 530, 16, 200], 664, 816, hopper)
        if form != "summed" and not variant.b_k_major:
            b = laid_out(b, "padded rows")
        dtype, (entries,) = variant.tma_dtype or FP32, sizes.values()
        old, bias = torch.randn(shape, device=hopper).to(dtype), torch.randn(7, shape[-1], device=hopper)
        accumulate = dtype == FP32
        job = describe(blank(shape, dtype, hopper), a, b, bias, entries, accumulate, clears_tail=False)
        problem = grouped.grouped_problem_of(job)
        for multicast in "", "a", "b":
            for num_sms in 0, 4:
                config = grouped_planner.config_of(variant, multicast, problem, job.groups, device.describe(0), num_sms)
                out = laid_out(old if accumulate else torch.zeros_like(old), "padded rows")
                addresses = map(address, (*stored(a), *stored(b), out, bias, entries))
                grouped.launcher(job, problem, config, Settings())(*addresses, grouped.counter_for(0))
                assert_grouped_right(out, a, b, sizes, bias, old if accumulate else None)
                assert_surroundings_untouched(out)
