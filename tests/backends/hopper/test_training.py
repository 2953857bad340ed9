"""Which kernels serve a training pass."""

import re

import pytest
import torch
from caches import cold_caches
from formats import MAIN, weights_of
from recording import recording
from support import BF16, ends_of

import finegemm as fg
from finegemm.base import notices

pytestmark = pytest.mark.filterwarnings("error::finegemm.SlowPathWarning")
TOKENS = 2048


@pytest.fixture
def kernels_of(monkeypatch):
    """Gives those of a function's forward pass, and of its backward pass."""
    monkeypatch.setattr(notices, "_given", set())

    def kernels(function):
        x = torch.empty(TOKENS, 1024, dtype=BF16, requires_grad=True)
        with cold_caches(), recording() as driver, fg.settings(backend="hopper"), fg.monitor() as report:
            result = function(x)
            count = len(driver.launches)
            result.backward(torch.empty_like(result))
        assert not [row.kernel for row in report.rows if re.search("copy|reference", row.kernel)]
        names = [launch.kernel for launch in driver.launches]
        return " ".join(names[:count]), " ".join(names[count:])

    return kernels


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("kind", ["fp8", *MAIN])
def test_the_gradient_through_frozen_weights(kernels_of, kind, grouped):
    w, offs = weights_of(kind, (1 + grouped, 512, 1024), "cpu"), ends_of([1000, 1048], "cpu")
    _, backward = kernels_of(lambda x: fg.grouped_mm(x, w.mT, offs=offs) if grouped else fg.matmul(x, w[0].mT))
    in_fp8 = r"quantize_bf16_1x128 quantize_transpose_fp8 gemm_fp8\w+"
    assert re.fullmatch(in_fp8 if kind == "fp8" else r"dequantize\w+ gemm_bf16\w+", backward)


@pytest.mark.parametrize(("recipe", "block"), [("deepseek", "128x1"), ("square_inputs", "128x128")])
def test_the_recipe_picks_the_kernel_of_the_weights_gradient(kernels_of, recipe, block):
    forward, backward = kernels_of(fg.nn.Linear(1024, 1024, False, dtype=BF16, recipe=recipe))
    assert re.fullmatch(rf"quantize_bf16_{block}_\w+cast_transpose\w+ quantize\w+ gemm_fp8\w+", forward)
    assert re.fullmatch(r"quantize_bf16_128x1_\w+ gemm_fp8\w+ gemm_fp8\w+", backward)
    assert ("colscaled" in backward) == (recipe == "deepseek")


@pytest.mark.parametrize("recipe", ["deepseek", "square_inputs"])
def test_and_of_the_experts_gradients(kernels_of, recipe):
    layer = fg.convert(fg.nn.Experts(2, 1024, 256, dtype=BF16), training=True, recipe=recipe)
    forward, backward = kernels_of(lambda x: layer(x, offs=ends_of([1000, 1048], "cpu")))
    assert re.fullmatch(r"(quantize\w+cast_transpose\w+ ){3}gemm_fp8\w+ quantize\w+swiglu\w* gemm_fp8\w+", forward)
    assert backward.count("raggedk") == 2
    assert ("colscaled" in backward) == (recipe == "deepseek")


def test_mlp_is_quantisers_and_products_alone(kernels_of):
    gate, up, down = (torch.empty(1024, 1024, dtype=BF16, requires_grad=True) for _ in range(3))
    forward, backward = kernels_of(lambda x: fg.mlp(x, (gate, up), down, fp8=True))
    assert re.fullmatch(r"(quantize\w+ ){4}(gemm_fp8\w+ ){2}quantize\w+swiglu gemm_fp8\w+", forward)
    assert re.fullmatch(r"quantize\w+( gemm_fp8\w+){2} quantize\w+swiglu_gradient( gemm_fp8\w+){4}", backward)
