"""The prologue and the residual of every dense variant, in every kind of launch."""

from functools import partial

import pytest
import torch
from caches import cold_caches
from formats import weights_of
from hypothesis import example, given, settings
from hypothesis import strategies as st
from recording import recording
from support import (
    BF16,
    FP16,
    FP32,
    H100,
    assert_right,
    assert_surroundings_untouched,
    blank,
    forget_plans,
    laid_out,
    norm_for,
    operand,
    operands,
    product_of,
    routed,
    same_bits,
)

import finegemm as fg
from finegemm import reference
from finegemm.backends.hopper.common import device
from finegemm.backends.hopper.common.device import SHARED_BYTES
from finegemm.backends.hopper.gemm import dense, ends
from finegemm.backends.hopper.gemm.planning import families, planner
from finegemm.backends.interface import Norm, Product, Prologue
from finegemm.base import formats
from finegemm.base.layout import Layout
from finegemm.base.operand import Operand, as_operand
from finegemm.base.options import Settings

DENSE = [x for x in families.dense_variants() + families.widening_variants() if not x.is_grouped]
K = 2816  # ends inside a span, and inside the longest K steps


def each(variants):
    return pytest.mark.parametrize("variant", list(variants), ids=lambda variant: variant.name)


def weights_for(variant, shape, gpu):
    kind = "fp8-row" if variant.prologue == "quantize by row" else variant.decoder or variant.format.name
    return weights_of(kind, shape, gpu)


def forced(variant, x, w, out, monkeypatch):
    """Makes the planner choose a config of each kind in turn. Under num_sms a CTA has several tiles."""
    problem, gpu = dense.problem_of(product_of(x, w, out)), device.describe(0)
    found = (c for sms in (0, 5, 2) for c in planner.configs(variant, problem, gpu, Settings(num_sms=sms)))
    kinds = {(min(c.splits, 3), c.multicast, c.helpers > 0, c.clusters < c.cluster_tiles(problem)): c for c in found}
    assert kinds
    monkeypatch.setattr(planner, "widens_first", lambda *_: False)
    for config in kinds.values():
        forget_plans(monkeypatch)
        monkeypatch.setattr(planner, "best_config", lambda *_, config=config: config)
        yield config


@each(x for x in DENSE if x.adds_residual and x.a_k_major and x.b_k_major)
@pytest.mark.memcheck
def test_a_residual_is_added_once(hopper, monkeypatch, variant):
    m, n = 2 * variant.block_m + 21, 2 * variant.block_n + 24
    if variant.swapped:
        m, n = variant.block_n * (1 + bool(variant.decoder)) - 3, 2 * variant.block_m + 24
    if variant.column_scales and not variant.swapped:
        x, w = operands("wgrad", m, n, K, hopper)
    else:
        x = operand((m, K), (1, 128) if variant.scaled else variant.format.dtype, hopper)
        w = weights_for(variant, (n, K), hopper).mT
    dtype = variant.tma_dtype or (BF16, FP16)[variant.block_n % 32 > 0]
    residual, bias = laid_out(operand((m, n), dtype, hopper) * 50, "padded rows"), torch.randn(n, device=hopper)
    for _ in forced(variant, x, w, residual, monkeypatch):
        out, own = blank((m, n), dtype, hopper), laid_out(residual, "padded rows")
        fg.matmul(x, w, bias=bias, residual=residual, out=out)
        assert_right(out, x, w, bias, residual)
        assert_surroundings_untouched(out)
        assert same_bits(fg.matmul(x, w, bias=bias, residual=own, out=own), out)


@each(families.with_prologues(DENSE))
@pytest.mark.parametrize("rows", [1, 5, 8])
@pytest.mark.memcheck
def test_a_prologue_gives_the_bits_of_a_ready_operand(hopper, monkeypatch, variant, rows):
    monkeypatch.setattr(ends, "MOST_VALUES", 1 << 20)
    n, k = 2 * variant.block_m + 24, K if rows == 1 else 2080 if rows == 5 else 1056
    k = k // 128 * 128 if variant.decoder else k
    x, w = laid_out(operand((rows, k), variant.x_dtype, hopper), "padded rows"), weights_for(variant, (n, k), hopper).mT
    x[1:2], x[2:3, -1], x[3:4, 7], x[4:5, 128:256] = 0, torch.inf, torch.nan, 0
    plain, fused = variant._replace(prologue="", x_dtype=None), 0
    block = 1, None if variant.prologue == "quantize by row" else 128
    for norm in [norm_for(k, x.dtype, hopper), *[None] * variant.scaled]:
        ready = reference.rms_norm(x, *norm) if norm else x
        ready = fg.quantize(ready, block=block, power_of_two=w.power_of_two) if variant.scaled else ready
        with monkeypatch.context() as patch:
            for _ in forced(plain, ready, w, blank((rows, n), FP32, hopper), patch):
                found, report = routed(partial(fg.matmul, x, w, rms_norm=norm, out_dtype=FP32, fp8=variant.scaled))
                assert same_bits(found.nan_to_num(1e30), fg.matmul(ready, w, out_dtype=FP32).nan_to_num(1e30))
                fused += [row.kernel.split()[0] for row in report] == [variant.name]
    assert fused


@pytest.mark.parametrize("kind", ["fp8", "fp8-row", "bf16", "mxfp4", "nvfp4", "int4-32z", "int8", "mxfp8"])
def test_a_token_takes_one_launch(kind):
    k = 4096 if kind in ("fp8", "fp8-row", "bf16") else 3072
    x, w = torch.empty(1, k, dtype=BF16), weights_of(kind, (1024, k), "cpu")
    with cold_caches(), recording() as driver:
        fg.matmul(x, w.mT, rms_norm=norm_for(k, BF16, "cpu"), residual=x[:, :1024], backend="hopper")
    assert len(driver.launches) == 1


@settings(max_examples=200)
@given(
    m=st.integers(1, 16),
    n=st.integers(1, 1000) | st.integers(1, 40000),
    k=(st.integers(1, 16) | st.integers(1, 1200)).map(lambda pieces: 32 * pieces),
    format=st.sampled_from([formats.fp8(), formats.SCALED["mxfp4"], formats.SCALED["int8"], formats.BF16]),
    norms=st.booleans(),
)
@example(m=15, n=640, k=128, format=formats.SCALED["mxfp4"], norms=True)  # two tiles of 8 tokens
def test_a_prologue_fits_its_tile_and_beside_the_ring(m, n, k, format, norms):
    def rows(count, columns, dtype=BF16):
        return Layout((1, count, columns), (0, columns, 1), dtype)

    scales = rows(*format.scales_shape((n, k)), format.scale_types[0]) if format.is_scaled else None
    w, quantize = Operand(rows(*format.data_shape((n, k)), format.dtype), scales, format), format.is_block_fp8
    prologue = Prologue(format.of_left_operand if quantize else None)
    prologue = prologue._replace(norm=Norm(rows(1, k), 1e-6) if norms or not quantize else None)
    job = Product(as_operand(rows(m, k)), w, rows(m, n), prologue=prologue)
    problem = dense.problem_of(job)
    if fused := ends.with_prologue(job, problem, planner.best_config(problem, H100, Settings())):
        config, tokens = fused
        resident = config.variant.shared_bytes(config.stages, config.splits)
        assert config.variant in families.with_prologues(DENSE)
        assert m <= config.variant.block_n
        assert (resident % 1024, tokens.staged % 16, tokens.staged_bytes % 16) == (0, 0, 0)
        assert tokens.staged + (m + bool(prologue.norm)) * tokens.staged_bytes == resident + config.prologue_bytes
        assert resident + config.prologue_bytes <= SHARED_BYTES
        assert not prologue.norm or k <= 32 * 32 * ends.PIECE  # a lane for each span
