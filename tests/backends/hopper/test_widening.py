"""Every variant that widens its weights, in every kind of launch, and the choice between them."""

import pytest
import torch
from formats import experts, weights
from hypothesis import given, settings
from hypothesis import strategies as st
from launching import assert_helpers_fit, assert_right_in_every_kind_of_launch
from recording import recording
from support import (
    BF16,
    FP32,
    H100,
    assert_grouped_right,
    assert_layer_right,
    assert_right,
    assert_surroundings_untouched,
    blank,
    ends_of,
    forget_plans,
    operand,
    product_of,
)

import finegemm as fg
from finegemm.backends.hopper.common.device import SHARED_BYTES
from finegemm.backends.hopper.gemm import dense, rewritten
from finegemm.backends.hopper.gemm.planning import families, grouped_planner, planner
from finegemm.backends.hopper.gemm.planning.config import Problem
from finegemm.backends.hopper.gemm.variants import DECODERS
from finegemm.backends.interface import Groups
from finegemm.base import formats
from finegemm.base.layout import Layout
from finegemm.base.options import Settings

VARIANTS = families.widening_variants()
SIDES = st.integers(1, 300) | st.integers(1, 40000) | st.just(2**30)
K = 2880  # leaves the rows of scales unaligned, and the last K step short


def kind_for(variant):
    """INT4 takes its quick way only with scales of the tokens' type."""
    if variant.decoder != "int4":
        return variant.decoder
    return "int4-64-fp16z" if variant.format == formats.FP16 else "int4-32z"


def tokens_for(variant, shape, gpu):
    return operand(shape, (1, 128) if variant.scaled else variant.format.dtype, gpu)


def each(variants):
    return pytest.mark.parametrize("variant", list(variants), ids=lambda variant: variant.name)


@settings(max_examples=300)
@given(
    sides=st.tuples(SIDES, SIDES, SIDES),
    kind=st.sampled_from([*((decoder, formats.BF16) for decoder in DECODERS), ("mxfp4", families.FP8_BY_ROW)]),
    longest_step=st.sampled_from([128, 256, 512]),
    batch_invariant=st.booleans(),
    num_sms=st.sampled_from([0, 0, 1, 7]),
    groups=st.none()
    | st.tuples(st.sampled_from(["ends", "counts"]), st.integers(1, 1024), st.sampled_from(["", "gated"])),
)
def test_every_config_can_run_without_a_new_kernel(sides, kind, longest_step, batch_invariant, num_sms, groups):
    options = Settings(batch_invariant=batch_invariant, num_sms=num_sms)
    problem = Problem(1, *sides, kind[1], BF16, decoder=kind[0], longest_step=longest_step)
    if groups is None:
        config = planner.best_config(problem, H100, options)
    else:
        entries = Groups(Layout((1, 1, groups[1]), (0, 0, 1), torch.int32), groups[0], sides[0], groups[1])
        config = grouped_planner.best_config("rows", problem._replace(epilogue=groups[2]), entries, H100, options)
    variant = config.variant
    assert variant in VARIANTS
    assert variant.block_k <= longest_step
    assert 2 <= config.stages <= variant.most_stages
    assert variant.shared_bytes(config.stages, config.splits) <= SHARED_BYTES
    assert 1 <= config.splits <= (config.k_steps(problem) if variant.can_split else 1)
    assert 1 <= config.clusters * config.splits * config.multicast_ctas <= (num_sms or 132)
    assert not batch_invariant or variant.teams * config.splits + config.helpers == 1
    assert groups or config.clusters <= config.cluster_tiles(problem) + config.helpers  # each cluster has work
    assert_helpers_fit(config, problem)


@pytest.mark.parametrize(
    ("m", "batch_invariant", "first"), [(64, False, "gemm"), (16384, False, "deq"), (16384, True, "gemm")]
)
def test_many_rows_widen_the_weights_first_unless_that_could_change_bits(m, batch_invariant, first):
    x, w = torch.empty(m, 4096, dtype=BF16), weights("mxfp8", (2048, 4096), "cpu")
    with recording() as driver:
        fg.matmul(x, w.mT, backend="hopper", batch_invariant=batch_invariant)
    assert driver.launches[0].kernel.startswith(first)


@pytest.mark.memcheck
@pytest.mark.parametrize("scale", [None, 0, 100, 150, 255])
def test_rewritten_weights_are_right_whatever_one_group_holds(hopper, monkeypatch, scale):
    """In three runs of columns, of which only the second has that group."""
    forget_plans(monkeypatch)
    monkeypatch.setattr(planner, "widens_first", lambda *_: True)
    monkeypatch.setattr(rewritten, "AT_ONCE", 256 * K)
    x, w, bias = (
        operand((333, K), (1, 128), hopper),
        weights("mxfp4", (600, K), hopper),
        torch.randn(600, device=hopper),
    )
    w.scales[7, 3:9], w.data[7, 48:144], x.data.view(torch.uint8)[:9, :-32], bias[300] = 0, 0, 0, 0
    if scale is not None:
        w.scales[300, -1] = scale
    with fg.monitor() as report:
        out = fg.matmul(x, w.mT, bias=bias, out=blank((333, 600), FP32, hopper))
    assert report.rows[0].kernel.endswith("after rewriting")
    assert_surroundings_untouched(out)
    if scale == 255:
        assert torch.equal(out.isnan(), (torch.arange(600, device=hopper) == 300).expand(333, -1))
    else:
        assert_right(out, x, w.mT, bias)


@pytest.mark.parametrize(("kind", "kernel"), [("mxfp4", "gemm_mxfp4_fp8_"), ("nvfp4", "gemm_nvfp4_bf16_")])
def test_fp8_tokens_keep_fp8_tensor_cores_where_the_weights_fit(kind, kernel):
    x, pair, down, ids, factors = experts(kind, 9, 2, 4, 256, 256, "cpu")
    with recording() as driver, fg.settings(backend="hopper"):
        fg.matmul(x, down[0].mT, fp8=True)
        fg.grouped_mm(x, down.mT, offs=ends_of([4, 5, 0, 0], "cpu"), fp8=True)
        fg.moe(x, pair, down, ids, factors, fp8=True)
    products = [launch.kernel for launch in driver.launches if launch.kernel.startswith("gemm")]
    assert [name[: len(kernel)] for name in products] == [kernel] * 3 + [f"gemm_{kind}_bf16_"[: len(kernel)]]


@each(variant for variant in VARIANTS if not variant.is_grouped)
@pytest.mark.memcheck
def test_a_dense_variant_runs_in_every_kind_of_launch(hopper, variant):
    """Ragged on every side, and its scales end inside a vector."""
    m, n, k = 2 * variant.block_n - 3, 2 * variant.block_m + 24, K if variant.block_k < 512 else 3072 - 256
    x, w = tokens_for(variant, (m, k), hopper), weights(kind_for(variant), (n - (not variant.tma_dtype), k), hopper)
    bias, dtype = torch.randn(w.shape[0], device=hopper), variant.tma_dtype or FP32
    problem = dense.problem_of(product_of(x, w.mT, blank((m, len(bias)), dtype, hopper)))
    assert planner.can_widen(variant, problem, batch_invariant=False)
    assert_right_in_every_kind_of_launch(variant, x, w.mT, bias, dtype)


@pytest.mark.parametrize("kind", ["mxfp4", "int4-32z"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_scales_are_not_copied_wherever_they_end(kind, tokens):
    """gpt-oss interleaves the gate's rows with the up ones, so the gate's scales end a row early."""
    x, (fused, _), _, ids, factors = experts(kind, tokens, 2, 4, 96, 128, "cpu")
    with recording(), fg.settings(backend="hopper"), fg.monitor() as report:
        fg.matmul(x, fused[0, :37].mT)
        fg.moe(x, (fused[:, ::2], fused[:, 1::2]), weights(kind, (4, 96, 64), "cpu"), ids, factors)
    assert [row.backend for row in report.rows if "copy" not in row.kernel] == ["hopper"] * 2


@each(variant for variant in VARIANTS if variant.is_grouped and not variant.epilogue)
@pytest.mark.memcheck
def test_a_grouped_variant_and_its_gated_twin_run(hopper, monkeypatch, variant):
    forget_plans(monkeypatch)
    usual = grouped_planner.widening_variant

    def forced(problem, *others):
        return (
            variant._replace(epilogue=problem.epilogue) if problem.format == variant.format else usual(problem, *others)
        )

    monkeypatch.setattr(grouped_planner, "widening_variant", forced)
    kind, sizes = kind_for(variant), [1, 0, 2 * variant.block_n + 5, variant.block_n]
    gate, up = (weights(kind, (4, 320, K), hopper, K**-0.5) for _ in range(2))
    x, groups = tokens_for(variant, (sum(sizes) + 3, K), hopper), {"offs": ends_of(sizes, hopper)}
    for num_sms in 0, 2:
        assert_grouped_right(fg.grouped_mm(x, gate.mT, **groups, num_sms=num_sms), x, gate.mT, groups)

    ids = torch.repeat_interleave(torch.tensor([*sizes, 3]))[torch.randperm(x.shape[0]), None].to(hopper)
    layer = x, (gate, up), weights(kind, (4, K, 320), hopper, 0.05), ids, torch.rand(ids.shape, device=hopper)
    assert_layer_right(fg.moe(*layer), *layer)
    alone = x[:1], *layer[1:3], torch.tensor([[3, -1, 0, 3]], device=hopper), torch.rand(1, 4, device=hopper)
    assert_layer_right(fg.moe(*alone), *alone)
