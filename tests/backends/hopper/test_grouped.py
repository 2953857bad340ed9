"""The Hopper back end's grouped configs, and each of their kernels on a small case."""

import itertools
from functools import partial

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
    assert_layer_right,
    assert_surroundings_untouched,
    grouped_case,
    laid_out,
    layer_case,
    planned,
    product_of,
    same_bits,
)

import finegemm as fg
from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.device import SHARED_BYTES
from finegemm.backends.hopper.gemm import grouped
from finegemm.backends.hopper.gemm.planning import families, grouped_planner
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.backends.interface import GroupedProduct, Groups
from finegemm.base import formats
from finegemm.base.layout import Layout
from finegemm.base.options import Settings
from finegemm.ops.quantize import groups_of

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
    column_scales = dtype == FP8 and grouping != "gated" and column_scales
    b_k_major = dtype == FP8 or grouping == "gated" or (grouping == "rows" and b_k_major)
    format = families.FP8_BY_ROW if column_scales else formats.UNSCALED.get(dtype, families.FP8)
    fusions = ("gather", "gated") if grouping == "gated" else ()
    problem = Problem(1, *sides, format, out_dtype, tma_store, False, True, b_k_major, *fusions)
    form = "ends" if cumulative or grouping != "rows" else "counts"
    groups = Groups(Layout((1, 1, count), (0, 0, 1), torch.int32), form, sides[0], count)
    config = grouped_planner.best_config(
        grouping.replace("gated", "rows"), problem, groups, H100, Settings(num_sms=num_sms)
    )
    assert config.variant in families.grouped_variants()
    assert 1 <= config.clusters * config.multicast_ctas <= min(num_sms or 132, 132)
    assert config.stages >= 3
    assert config.variant.shared_bytes(config.stages, 1) <= SHARED_BYTES


@pytest.mark.parametrize(
    ("m", "n", "form", "alignment", "tile", "ctas"),
    [
        (1024, 1536, "labels", 128, (64, 128), 132),  # one token of Qwen3-30B-A3B, as vLLM pads it
        (8, 2048, "slots", 1, (64, 128), 128),  # and as `moe` has it
        (2048, 1536, "labels", 128, (128, 256), 132),
        (1024, 1536, "ends", 1, (128, 256), 132),
        (8, 2048, "counts", 1, (128, 256), 132),
    ],
)
def test_few_groups_get_a_tile_that_fills_the_device(m, n, form, alignment, tile, ctas):
    problem = Problem(1, m, n, 2048, families.FP8, BF16, True, False, True, True)
    groups = Groups(Layout((1, 1, 128), (0, 0, 1), torch.int32), form, m, 128, alignment)
    config = grouped_planner.best_config("rows", problem, groups, H100, Settings())
    assert (config.variant[1:3], config.clusters * config.multicast_ctas) == (tile, ctas)


@pytest.mark.parametrize(("slots", "experts", "tile", "ctas"), [(8, 128, (64, 128), 96), (40, 5, (128, 256), 132)])
def test_a_lone_token_gets_a_gated_tile_that_fills_the_device(slots, experts, tile, ctas):
    problem = Problem(1, slots, 768, 2048, families.FP8, FP8, prologue="gather", epilogue="gated")
    groups = Groups(Layout((1, 1, slots), (0, 0, 1), torch.int32), "slots", slots, experts)
    config = grouped_planner.best_config("rows", problem, groups, H100, Settings())
    assert (config.variant[1:3], config.clusters * config.multicast_ctas) == (tile, ctas)


@pytest.mark.parametrize(
    "variant", [v for v in families.grouped_variants() if not v.prologue], ids=lambda variant: variant.name
)
@pytest.mark.memcheck
def test_runs_in_every_kind_of_launch(hopper, variant):
    is_square = variant.grouping == "k" and variant.scaled
    kind = "wgrad" if variant.column_scales else "square inputs" if is_square else variant.format.name
    for form in ["summed"] if variant.grouping == "k" else ["rows", "masked"]:
        a, b, sizes, shape = grouped_case(form, kind, [1, 0, 70, 150, 530, 16, 200], 664, 816, hopper)
        if form != "summed" and not variant.b_k_major:
            b = laid_out(b, "padded rows")
        dtype, (entries,) = variant.tma_dtype or FP32, sizes.values()
        old, bias = torch.randn(shape, device=hopper).to(dtype), torch.randn(7, shape[-1], device=hopper)
        accumulate = dtype == FP32
        for multicast, num_sms in itertools.product(("", "a", "b"), (0, 4)):
            out = laid_out(old if accumulate else torch.zeros_like(old), "padded rows")
            planned(partial(_launch, variant, multicast, num_sms), a, b, out, bias, entries)
            assert_grouped_right(out, a, b, sizes, bias, old if accumulate else None)
            assert_surroundings_untouched(out)


@pytest.mark.parametrize("sizes", [[300, 1, 0, 128, 65], [64, 129, 700], [20] * 31 + [256, 100]], ids=len)
@pytest.mark.parametrize("form", ["rows", "masked"])
@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_no_tail_changes_a_bit(hopper, kind, form, sizes):
    """Each number of SMs halves other tiles, and one SM none. A pair that works apart has an odd column of tiles."""
    a, b, sizes, _ = grouped_case(form, kind, sizes, 1160, 384, hopper)
    assert_grouped_right(expected := fg.grouped_mm(a, b, **sizes, num_sms=1), a, b, sizes)
    for num_sms in range(2, 80, 3):
        assert same_bits(fg.grouped_mm(a, b, **sizes, num_sms=num_sms), expected), num_sms


@pytest.mark.parametrize("tokens", [1, 40, 300, 900])
@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_no_tail_changes_a_bit_of_the_layer(hopper, kind, tokens):
    """Nor do pairs of small gated tiles, of which 900 tokens give each several."""
    layer = layer_case(kind, tokens, 2, 5, 768, 384, hopper)
    biases = [torch.randn(5, n, device=hopper).bfloat16() for n in (384, 384, 768)]
    run = partial(fg.moe, *layer, gate_up_bias=biases[:2], down_bias=biases[2])
    assert_layer_right(expected := run(num_sms=1), *layer, biases=biases)
    for num_sms in *range(2, 40, 3), 0:
        assert same_bits(run(num_sms=num_sms), expected), num_sms


def _launch(variant, multicast, num_sms, plan, a, b, out, bias, entries):
    cuts_k = variant.grouping == "k"
    groups = groups_of(entries, "counts" if a.ndim == 3 else "ends", a.shape[-1 if cuts_k else -2])
    job = GroupedProduct(product_of(a, b, out, bias, out.dtype == FP32), groups, cuts_k)
    problem = grouped.grouped_problem_of(job)
    config = grouped_planner.config_of(variant, multicast, problem, groups, device.describe(0), num_sms)
    plan.add(grouped.launch_of(job, problem, config, Settings(), plan.workspace))
