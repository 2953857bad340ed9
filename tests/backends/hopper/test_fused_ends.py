"""Which kernels serve `mlp`, and its results on those that only many rows reach."""

import re

import pytest
import torch
from caches import cold_caches
from formats import mlp_case, weights_of
from recording import recording
from support import BF16, assert_mlp_right, assert_overlap_changes_no_bit, norm_for, operand, routed

import finegemm as fg


@pytest.mark.parametrize(
    ("kind", "rows", "settings", "kernels"),
    [
        ("fp8", 1, {}, r"gemm_fp8\w+quantize\w+ rows_activate_fp32_to_fp8 gemm_fp8\w+"),
        ("mxfp4", 1, {}, r"gemm_mxfp4\w+norm\w+ rows_activate_fp32_to_bf16 gemm_mxfp4\w+"),
        ("fp8", 4096, {}, r"rows_norm_bf16_to_fp8\w+ gemm_fp8\w+gated\w+ gemm_fp8\w+"),
        ("fp8-row", 4096, {}, r"rows_norm_bf16_to_fp8_by_row\w+ gemm_fp8\w+gated\w+ gemm_fp8\w+"),
        ("mxfp4", 4096, {}, r"rows_norm\w+ dequantize\w+ dequantize\w+ gemm_bf16\w+gated.*"),
        ("fp8", 4096, {"batch_invariant": True}, r"rows_norm\w+ gemm_fp8\w+ rows_activate\w+ gemm_fp8\w+"),
    ],
)
def test_the_launches_of_mlp(kind, rows, settings, kernels):
    gate_up, down = (weights_of(kind, shape, "cpu") for shape in ((4096, 1024), (1024, 2048)))
    with cold_caches(), recording() as driver, fg.settings(backend="hopper", **settings):
        fg.mlp(torch.empty(rows, 1024, dtype=BF16), gate_up, down, rms_norm=norm_for(1024, BF16, "cpu"))
    assert re.fullmatch(kernels, " ".join(launch.kernel for launch in driver.launches))


@pytest.mark.memcheck
@pytest.mark.parametrize(
    ("kind", "rows", "hidden", "inner"),
    [
        ("fp8", 1100, 512, 2048),
        ("fp8", 1100, 264, 2000),
        ("fp8-row", 1100, 256, 2048),
        ("fp8-tensor", 1100, 256, 2048),
        ("bf16", 1100, 200, 2003),
        ("fp16", 600, 256, 4096),
        ("mxfp4", 4096, 1024, 2048),
    ],
)
def test_many_rows_are_activated_as_they_are_stored(hopper, kind, rows, hidden, inner):
    x, pair, down = mlp_case(kind, rows, hidden, inner, hopper)
    gate_up, norm, bias = pair, norm_for(hidden, x.dtype, hopper), operand((2 * inner,), x.dtype, hopper) / 2
    if inner % 128 == 0:
        gate_up = weights_of(kind, (2 * inner, hidden), hopper, hidden**-0.5)
        pair = gate_up[:inner], gate_up[inner:]
    options = {"residual": x, "activation": "swiglu_oai", "swiglu_limit": 2}
    found, report = routed(lambda: fg.mlp(x, gate_up, down, rms_norm=norm, gate_up_bias=bias, **options))
    assert_mlp_right(found, x, pair, down, norm, biases=[*bias.chunk(2), None], **options)
    assert any("gated" in row.kernel for row in report)


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
@pytest.mark.parametrize("rows", [1, 16, 1100])
def test_overlap_changes_no_bit_of_a_chain(hopper, kind, rows):
    (x, pair, down), norm = mlp_case(kind, rows, 2048, 2048, hopper), norm_for(2048, BF16, hopper)

    def chain():
        y = x
        for _ in range(3):
            y = fg.matmul(y, down.mT, rms_norm=norm, residual=y)
            y = fg.mlp(y, pair, down, rms_norm=norm)
            fg.mlp(y, pair, down, rms_norm=norm, residual=y, out=y)
        return y

    assert_overlap_changes_no_bit(chain)
