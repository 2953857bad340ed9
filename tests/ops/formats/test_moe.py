"""moe with every format, biases and activations."""

import formats
import pytest
import torch
from formats import MAIN, experts
from support import BF16, FP16, FP32, as_multiplied, assert_layer_right, blank, layer_case, operand, same_bits

import finegemm as fg
from finegemm import reference
from finegemm.base.quantized import PER_MATRIX, mapped


def case(kind, *sizes):
    return layer_case(kind, *sizes) if kind in ("fp8", "bf16") else experts(kind, *sizes)


def biases_for(down, dtype=BF16):
    count, hidden, inner = down.shape
    return [operand((count, columns), dtype, down.device) for columns in (inner, inner, hidden)]


@pytest.mark.kernels
@pytest.mark.memcheck
@pytest.mark.parametrize(("tokens", "dtype"), [(1, BF16), (19, FP16), (170, BF16)])
@pytest.mark.parametrize("kind", [*MAIN, "int4-row-fp32", "fp8-tensor"])
def test_each_format(device, kind, tokens, dtype):
    x, pair, down, ids, weights = experts(kind, tokens, 2, 3, 288, 224, device, dtype)
    ids[-1, 0] = -1
    assert_layer_right(
        fg.moe(x, pair, down, ids, weights, out=blank(x.shape, FP32, device)), x, pair, down, ids, weights
    )


@pytest.mark.parametrize("tokens", [1, 16, 60, 130, 256, 400, 700, 1500])
@pytest.mark.parametrize("kind", ["mxfp4", "int4-32z", "mxfp8"])
def test_a_models_shape(gpu, kind, tokens):
    x, pair, down, ids, weights = experts(kind, tokens, 2, 8, 2880, 1440, gpu)
    assert_layer_right(fg.moe(x, pair, down, ids, weights), x, pair, down, ids, weights)


@pytest.mark.kernels
@pytest.mark.memcheck
@pytest.mark.parametrize("tokens", [1, 150])
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai", "geglu"])
@pytest.mark.parametrize("kind", ["fp8", "bf16", "mxfp4", "nvfp4", "fp8-row"])
def test_biases_and_activations(device, kind, activation, tokens):
    x, pair, down, ids, weights = case(kind, tokens, 2, 3, 256, 160, device)
    biases = biases_for(down)
    options = {"activation": activation, "gate_up_bias": torch.cat(biases[:2], 1), "down_bias": biases[2]}
    result = fg.moe(x, pair, down, ids, weights, swiglu_limit=1.5, **options)
    assert_layer_right(result, x, pair, down, ids, weights, 1.5, activation=activation, biases=biases)


def test_gpt_oss_activation_by_its_definition():
    gate, up = torch.tensor([9.0, -8.0], dtype=torch.float64)
    assert reference.activate(gate, up, "swiglu_oai", 7).item() == pytest.approx(-41.9997, abs=1e-4)


@pytest.mark.kernels
@pytest.mark.memcheck
@pytest.mark.parametrize(("kind", "tokens"), [("mxfp4", 1), ("mxfp4", 7), ("int4-32z", 7)])
def test_fused_and_interleaved_weights_are_read_where_they_lie(device, kind, tokens):
    x, pair, down, ids, weights = experts(kind, tokens, 2, 3, 96, 64, device)
    biases = biases_for(down, FP32)
    expected = fg.moe(x, pair, down, ids, weights, gate_up_bias=biases[:2])

    def joined(join):
        parts = iter(pair[1]._parts)
        fused = mapped(pair[0], lambda part, kind: part if kind == PER_MATRIX else join(part, next(parts)))
        return fused, join(*biases[:2])

    fused, bias = joined(lambda gate, up: torch.cat((gate, up), 1))
    assert same_bits(fg.moe(x, fused, down, ids, weights, gate_up_bias=bias), expected)
    fused, bias = joined(lambda gate, up: torch.stack((gate, up), 2).flatten(1, 2))
    views = {"gate_up_bias": (bias[:, ::2], bias[:, 1::2])}
    assert same_bits(fg.moe(x, (fused[:, ::2], fused[:, 1::2]), down, ids, weights, **views), expected)


@pytest.mark.kernels
@pytest.mark.parametrize(("ready", "tokens"), [(False, 9), (True, 9), (False, 1), (True, 1)])
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4", "fp8-32x32"])
def test_fp8_activations(device, kind, ready, tokens):
    x, pair, down, ids, weights = experts(kind, tokens, 2, 3, 288, 160, device)
    rounded = as_multiplied(x, down, fp8=True)
    result = fg.moe(rounded if ready else x, pair, down, ids, weights, fp8=not ready, swiglu_limit=10)
    assert_layer_right(result, rounded, pair, down, ids, weights, 10)


@pytest.mark.parametrize("kind", ["fp8", "bf16", "fp8-row", "nvfp4"])
@pytest.mark.parametrize("x_kind", ["mxfp8", "int4-32z", "fp8-row", "fp8-tensor"])
def test_an_input_in_any_format(device, kind, x_kind):
    _, pair, down, ids, factors = case(kind, 9, 2, 3, 256, 128, device)
    x = formats.weights(x_kind, (9, 256), device)
    result = fg.moe(x, pair, down, ids, factors)
    if kind == "bf16" and x.format == "fp8":  # float weights are quantised to meet it
        *pair, down = (reference.quantize(w, (1, None)) for w in (*pair, down))
    assert_layer_right(result, x, pair, down, ids, factors)


def test_a_function_as_the_activation(device):
    def situ(gate, up):
        return 4 * (gate / 4).tanh() * gate.sigmoid() * 25 * (up / 25).tanh()

    x, pair, down, ids, weights = experts("mxfp4", 9, 2, 3, 96, 64, device)
    for out in None, blank(x.shape, BF16, device):
        result = fg.moe(x, pair, down, ids, weights, activation=situ, out=out)
        assert_layer_right(result, x, pair, down, ids, weights, activation=situ)


def test_the_input_and_the_biases_get_gradients(device):
    x, pair, down, ids, weights = experts("mxfp4", 9, 2, 3, 96, 64, device)
    leaves = [y.requires_grad_() for y in (x, *biases_for(down, FP32))]
    result = fg.moe(x, pair, down, ids, weights, activation="swiglu_oai", gate_up_bias=leaves[1:3], down_bias=leaves[3])
    exact = reference.moe(x, *pair, down, ids, weights, None, "swiglu_oai", leaves[1:]).exact
    gradient = torch.randn_like(result)
    for found, expected in zip(
        *(torch.autograd.grad(y, leaves, gradient.to(y.dtype)) for y in (result, exact)), strict=True
    ):
        assert (found - expected).abs().max() < 0.02 * expected.abs().max()


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "activation is 'relu'", {"activation": "relu"}),
        (ValueError, "activation gave no tensor in the shape", {"activation": lambda gate, up: gate[0]}),
        (ValueError, r"gate_up_bias has shape \(3, 64\)", {"gate_up_bias": torch.ones(3, 64)}),
        (ValueError, "gate_up_bias has 3 parts", {"gate_up_bias": [torch.ones(3, 64)] * 3}),
        (ValueError, r"down_bias has shape \(96,\)", {"down_bias": torch.ones(96)}),
        (TypeError, "down_bias is torch.int64", {"down_bias": torch.ones(3, 96).long()}),
        (TypeError, "x is torch.float32", {"x": torch.ones(9, 96)}),
        (ValueError, "down is nvfp4", {"down": fg.quantize(torch.ones(3, 96, 64), format="nvfp4")}),
        (ValueError, "down has blocks of", {"down": fg.quantize(torch.ones(3, 64, 96), format="mxfp4").mT}),
    ],
)
def test_bad_arguments_are_named(error, message, changes):
    names = "x", "gate_up", "down", "expert_ids", "expert_weights"
    arguments = dict(zip(names, experts("mxfp4", 9, 2, 3, 96, 64, "cpu"), strict=True))
    with pytest.raises(error, match=message):
        fg.moe(**arguments | changes)
