"""Frozen layers in every format."""

import copy
import io

import pytest
import torch
from formats import FORMATS
from support import BF16, FP16, FP32, as_multiplied, assert_layer_right, assert_right, compiled, operand, same_bits

import finegemm as fg
from finegemm import reference

KINDS = {
    kind: FORMATS[kind][:2]
    for kind in ("mxfp4", "nvfp4", "int4", "int8", "mxfp8", "fp8-32x32", "fp8-row", "fp8-tensor")
}
EVERY_FORMAT = pytest.mark.parametrize(("format", "block"), KINDS.values(), ids=KINDS)
PROJECTIONS = "gate_proj", "up_proj", "down_proj"
OAI = {"activation": "swiglu_oai", "swiglu_limit": 1.0, "bias": True}


def linear(format, block=None, device="cpu", dtype=BF16, sides=(256, 96), bias=True):
    return fg.nn.Linear(*sides, bias, device, dtype, trainable=False, format=format, block=block)


def experts(format, block=None, device="cpu", dtype=BF16, **options):
    layer = fg.nn.Experts(2, 256, 128, device, dtype, trainable=False, format=format, block=block, **options)
    for bias in layer.parameters():
        bias.normal_()
    return layer


def float_experts(device, dtype=BF16):
    """A state, its three stacks of weights, and their biases."""
    stacks = [operand((2, *sides), dtype, device) / 16 for sides in ((128, 256), (128, 256), (256, 128))]
    biases = [operand(stack.shape[:2], dtype, device) for stack in stacks]
    parts = {"weight": stacks, "bias": biases}
    keys = ((i, j, last) for i in range(2) for j in range(3) for last in parts)
    return {f"{i}.{PROJECTIONS[j]}.{last}": parts[last][j][i] for i, j, last in keys}, stacks, biases


def call(layer, x):
    if isinstance(layer, fg.nn.Linear):
        return layer(x)
    ids = torch.arange(2 * x.shape[0], device=x.device).view(-1, 2) % 3
    return layer(x, ids, ids + 0.5)


def assert_holds(layer, state):
    own = layer.state_dict()
    assert {key: x.shape for key, x in own.items()} == {key: x.shape for key, x in state.items()}
    assert all(same_bits(own[key].cpu(), x.cpu()) for key, x in state.items())


def reloaded(value, only_class):
    torch.save(value, file := io.BytesIO())
    with torch.serialization.safe_globals([only_class]):
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def in_16_bits(x, w):
    return as_multiplied(x.to(BF16) if x.dtype == FP32 and not w._format.is_rowwise_fp8 else x, w)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@EVERY_FORMAT
def test_linear_multiplies_by_what_quantize_makes(device, format, block, dtype):
    plain, x = (
        torch.nn.Linear(256, 72, device=device, dtype=dtype).requires_grad_(False),
        operand((5, 256), dtype, device),
    )
    layer, w = fg.convert(plain, format=format, block=block), reference.quantize(plain.weight, block, format=format)
    y = layer(x)
    assert (layer.format, layer.block, y.dtype) == (format, block, dtype)
    assert_right(y, in_16_bits(x, w), w.mT, plain.bias)
    assert sum(x.nbytes for x in layer.buffers()) <= w.data.nbytes + w.scales.nbytes + 16
    loaded = linear(format, block, device, FP16, (256, 72)).to(dtype)
    loaded.load_state_dict(plain.state_dict())
    assert_holds(loaded, layer.state_dict())


@pytest.mark.parametrize(("format", "block"), [("fp8", (128, 128)), *KINDS.values()], ids=["fp8", *KINDS])
def test_experts_with_biases_routed_and_sorted(device, format, block):
    (state, stacks, biases), layer = float_experts(device), experts(format, block, device, **OAI)
    layer.load_state_dict(state)
    gate, up, down = (reference.quantize(stack, block, format=format) for stack in stacks)
    x, ids = operand((9, 256), FP32, device), (torch.arange(9, device=device) // 4)[:, None]
    rounded = x if format == "fp8" and block != (32, 32) else x.to(BF16)
    for y in layer(x, ids, torch.ones(9, 1, device=device)), layer(x, offs=torch.tensor([4, 8], device=device)):
        assert y.dtype == FP32
        assert_layer_right(
            y, rounded, (gate, up), down, ids, torch.ones_like(ids), 1.0, activation="swiglu_oai", biases=biases
        )


def test_a_module_as_the_activation(device):
    class Gated(torch.nn.Module):
        def forward(self, gate, up):
            return gate.tanh() * up

    (state, stacks, biases), layer = (
        float_experts(device),
        experts("mxfp4", None, device, activation=Gated(), bias=True),
    )
    layer.load_state_dict(state)
    gate, up, down = (reference.quantize(stack, format="mxfp4") for stack in stacks)
    x, ids = operand((4, 256), BF16, device), torch.randint(2, (4, 1), device=device)
    assert_layer_right(
        copy.deepcopy(layer)(x, ids, ids + 0.5), x, (gate, up), down, ids, ids + 0.5, activation=Gated(), biases=biases
    )


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@EVERY_FORMAT
def test_the_state_is_that_of_compressed_tensors(format, block, dtype):
    compressed, w = pytest.importorskip("compressed"), torch.randn(96, 256).to(dtype)
    layer, state = linear(format, block, dtype=FP16, bias=False), compressed.compress(w, format, block)
    layer.load_state_dict(state)
    assert_holds(layer, state)
    x, expected = torch.eye(256, dtype=BF16), compressed.decompress(state, format, block)
    torch.testing.assert_close(layer(x).mT.float(), expected.float(), rtol=2**-6, atol=0)


@pytest.mark.parametrize(
    ("block", "sides"), [((1, 32), (64, 24)), ((1, 128), (256, 13)), ((1, None), (42, 5))], ids=str
)
def test_zero_points_come_and_go_with_the_state(device, block, sides):
    compressed, w = pytest.importorskip("compressed"), (torch.randn(sides[::-1]) + 1).to(FP16)
    layer, x = linear("int4", block, device, sides=sides, bias=False), torch.eye(sides[0], dtype=FP16, device=device)
    for symmetric in False, True, False:
        layer.load_state_dict(state := compressed.compress(w, "int4", block, symmetric))
        assert_holds(layer, state)
        assert torch.equal(layer(x).mT.cpu(), compressed.decompress(state, "int4", block))
    layer.load_state_dict({"weight": w})
    assert_holds(layer, compressed.compress(w, "int4", block))


def test_a_global_scale_keeps_its_bits_although_its_reciprocal_does_not():
    divisors = torch.rand(100) * 1000
    layer, inexact = linear("nvfp4"), divisors[1 / (1 / divisors) != divisors]
    layer.load_state_dict(state := layer.state_dict() | {"weight_global_scale": inexact[:1]})
    assert_holds(layer, state)


def test_experts_that_are_loaded_one_by_one_keep_every_value(device):
    """The second brings zero points, and scales of another type."""
    compressed, layer = pytest.importorskip("compressed"), experts("int4", None, device)
    x, ids = operand((4, 256), BF16, device), torch.zeros(4, 1, dtype=torch.int32, device=device)
    before, state = layer(x, ids, ids + 1.0), compressed.compress(torch.randn(256, 128).half(), "int4", symmetric=False)
    old = layer.state_dict()["0.up_proj.weight_scale"].clone()
    layer.load_state_dict({f"1.down_proj.{key}": x for key, x in state.items()}, strict=False)
    own = layer.state_dict()
    assert all(torch.equal(own[f"1.down_proj.{key}"].cpu(), x) for key, x in state.items())
    assert torch.equal(own["0.up_proj.weight_scale"], old.float())
    torch.testing.assert_close(layer(x, ids, ids + 1.0), before, rtol=0, atol=before.abs().max() / 50)


@pytest.mark.parametrize("make", [linear, lambda *given: experts(*given, **OAI)], ids=["linear", "experts"])
@EVERY_FORMAT
def test_the_weights_survive(device, make, format, block):
    layer, x = make(format, block, device), operand((3, 256), BF16, device)
    expected, state = call(layer, x), copy.deepcopy(layer.state_dict())
    unpickled, saved = (reloaded(value, type(layer)) for value in (layer, layer.state_dict()))
    moved = copy.deepcopy(layer).float().type(torch.float64).cpu().to(device, BF16)
    filled, assigned = make(format, block, device), make(format, block, "meta")
    assert {key: x.shape for key, x in assigned.state_dict().items()} == {key: x.shape for key, x in state.items()}
    filled.load_state_dict(saved)
    for has_biases in True, False:  # as from two shards
        shard = {key: x for key, x in state.items() if key.endswith("bias") == has_biases}
        assigned.load_state_dict(shard, strict=False, assign=True)
    for other in unpickled, moved, filled, assigned:
        assert_holds(other, state)
        assert same_bits(call(other, x), expected)
    drawn = make(format, block, "meta").to_empty(device=device)
    drawn.reset_parameters()
    assert 0.01 < call(drawn, x).std() < 2


@pytest.mark.parametrize("make", [linear, lambda *given: experts(*given, **OAI)], ids=["linear", "experts"])
@pytest.mark.parametrize("kind", ["nvfp4", "int4"])
def test_compiled(device, make, kind):
    layer, x = make(*KINDS[kind], device), operand((5, 256), FP32, device)
    assert same_bits(compiled(call, device)(layer, x), call(layer, x))


@pytest.mark.parametrize("kind", ["mxfp4", "fp8-row"])
def test_autocast_picks_the_type_of_the_product(device, kind):
    plain, x = torch.nn.Linear(256, 8, False, device).requires_grad_(False), operand((5, 256), FP32, device)
    (format, block), w = KINDS[kind], reference.quantize(plain.weight, KINDS[kind][1], format=KINDS[kind][0])
    with torch.autocast(device.type, FP16):
        y, routed = fg.convert(plain, format=format, block=block)(x), call(experts(format, block, device), x)
    assert y.dtype == routed.dtype == FP16
    assert_right(y, as_multiplied(x if format == "fp8" else x.half(), w), w.mT)


@pytest.mark.parametrize("kind", ["mxfp4", "int4", "fp8-row"])
def test_the_input_gets_its_gradient(device, kind):
    (format, block), (state, stacks, biases) = KINDS[kind], float_experts(device)
    first, second = linear(format, block, device, sides=(256, 128)), experts(format, block, device, bias=True)
    first.load_state_dict({"weight": stacks[0][0], "bias": biases[0][0]}), second.load_state_dict(state)
    weights = [reference.quantize(stack, block, format=format) for stack in stacks]
    x, ids = operand((6, 256), FP32, device).requires_grad_(), torch.randint(2, (6, 1), device=device)
    for found, exact in (
        (first(x), x @ weights[0][0].dequantize().mT),
        (second(x, ids, ids + 0.5), reference.moe(x, *weights, ids, ids + 0.5, biases=biases).exact.float()),
    ):
        upstream = torch.randn_like(found)
        (found,), (exact,) = (torch.autograd.grad(y, x, upstream) for y in (found, exact))
        assert (found - exact).abs().max() < (0.06 if format == "fp8" else 0.02) * exact.abs().max()


def test_a_state_of_another_format_is_refused_and_changes_nothing():
    kinds = [*KINDS.values(), ("fp8", None), ("fp8", (1, 32)), ("int4", (1, 32)), ("int8", (1, 32))]
    layers = [linear(*kind, bias=False) for kind in kinds]
    states = [copy.deepcopy(layer.state_dict()) for layer in layers]
    master = fg.nn.Linear(256, 96, False)
    for layer, own in zip(layers, states, strict=True):
        for target, state in [(layer, x) for x in states if x is not own] + [(master, own)] * (
            layer.block != (128, 128)
        ):
            with pytest.raises(RuntimeError, match=r"weight.*expected"):
                target.load_state_dict(state, strict=False)
        assert_holds(layer, own)


@pytest.mark.parametrize(
    ("format", "changes", "message"),
    [
        ("int8", {"weight_zero_point": torch.ones(96, 1)}, "the state has .*weight_zero_point"),
        ("int4", {"weight_g_idx": torch.ones(256)}, "weight_g_idx is torch.float32"),
        ("int4", {"weight_g_idx": torch.ones(256).int()}, "weight_g_idx does not put 128 columns in each group"),
        ("int4", {"weight_permutation": torch.ones(256).int()}, "weight_permutation does not name each"),
        ("int8", {"weight_g_idx": torch.ones(256).int()}, "the state has .*weight_g_idx"),
        ("int4", {"weight_shape": torch.tensor([96, 250])}, r"weight_shape is \[96, 250\]"),
        ("int4", {"weight_zero_point": torch.ones(96, 2).byte()}, r"weight_zero_point is .* int32 of shape \(12, 2\)"),
        ("int4", {"weight_packed": torch.ones(96, 64).int()}, r"weight_packed is torch.int32 of shape \(96, 64\)"),
        ("nvfp4", {"weight_global_scale": None}, "expected .*weight_global_scale for nvfp4"),
        ("nvfp4", {"weight_global_scale": torch.ones(2)}, "weight_global_scale is .* expected one float"),
        ("nvfp4", {"weight_scale_2": torch.ones(())}, "the state has .*weight_scale_2"),
        ("mxfp4", {"weight": torch.ones(96, 256)}, "the state has weight, weight_packed"),
        ("mxfp4", {"weight_scale": 1.0}, "weight_scale is a float"),
        ("mxfp8", {"weight_scale": None}, "weight is FP8, but its scales are missing"),
    ],
)
def test_a_spoilt_state_is_refused_by_its_key(format, changes, message):
    layer = linear(format)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({k: x for k, x in (layer.state_dict() | changes).items() if x is not None}, strict=False)


def test_refusals():
    for make, message in (
        (lambda: fg.nn.Linear(128, 8, format="int4"), "format is int4 .* for frozen layers"),
        (lambda: fg.nn.Experts(1, 128, 128, block=(32, 32)), r"format is fp8 in blocks of \(32, 32\), which is for"),
        (lambda: fg.convert(torch.nn.Linear(128, 8), True, format="mxfp4"), "for frozen layers"),
        (lambda: fg.nn.Experts(1, 8, 8, bias=True), "bias is True, but training needs"),
        (lambda: fg.nn.Experts(1, 8, 8, activation="geglu"), "activation is 'geglu', but training needs"),
        (lambda: experts("int4", activation="relu"), "activation is 'relu'"),
        (lambda: experts("int4", (1, 256)), "intermediate_size is 128, but int4"),
        (lambda: linear("int4", sides=(96, 8)), "in_features is 96, but int4 .* multiple of 128"),
        (lambda: linear("mxfp4", (32, 1)), r"block is \(32, 1\)"),
        (lambda: linear("fp8", (1, 128)), r"block is \(1, 128\)"),
        (lambda: linear("int3"), "format is 'int3'"),
        (lambda: fg.convert(linear("int4")), "the model has only weights in int4"),
        (lambda: fg.convert(linear("fp8"), format="int4"), "the model has only weights in fp8"),
    ):
        with pytest.raises(ValueError, match=message):
            make()


def with_desc_act(sides):
    """A state as GPTQ's groups make it, and its values."""
    (rows, columns), shifts = sides, torch.arange(0, 32, 4)
    codes, groups = torch.randint(16, sides), torch.randperm(columns).int() // 32
    scales = (0.01 + torch.rand(rows, columns // 32) / 50).to(BF16)
    words = (codes.view(rows, -1, 8) << shifts).sum(2).int()
    return {"weight_packed": words, "weight_scale": scales, "weight_g_idx": groups}, (codes - 8) * scales[
        :, groups
    ].float()


def test_desc_act_permutes_the_input(device):
    (state, values), layer = with_desc_act((96, 256)), linear("int4", (1, 32), device, bias=False)
    layer.load_state_dict(state)
    again, x = linear("int4", (1, 32), device, bias=False), torch.eye(256, dtype=BF16, device=device)
    again.load_state_dict(layer.state_dict())
    for found in layer(x).mT, again(x).mT, compiled(call, device)(layer, x).mT, layer.weight:
        assert torch.equal(found.cpu(), values.to(BF16))
    weight, groups = layer.held("weight").g_idx()
    assert torch.equal(groups.cpu(), state["weight_g_idx"])
    assert torch.equal(weight.data.cpu().view(torch.int32), state["weight_packed"])
    again.load_state_dict({"weight": values})
    assert "weight_permutation" not in again.state_dict()


def test_desc_act_gives_each_expert_its_own_order(device):
    sides = dict(zip(PROJECTIONS, ((128, 256), (128, 256), (256, 128)), strict=True))
    made = {(i, name): with_desc_act(sides[name]) for i in range(2) for name in PROJECTIONS}
    layer, x = experts("int4", (1, 32), device), operand((9, 256), BF16, device)
    layer.load_state_dict(
        {f"{i}.{name}.{key}": x for (i, name), (state, _) in made.items() for key, x in state.items()}
    )
    stacks = [torch.stack([made[i, name][1] for i in range(2)]).to(device) for name in PROJECTIONS]
    ids = torch.arange(18, device=device).view(9, 2) % 3
    expected = reference.moe(x, *stacks, ids, ids + 0.5).exact
    torch.testing.assert_close(call(layer, x).double(), expected, rtol=2**-6, atol=expected.abs().max() / 100)


@pytest.mark.parametrize("make", [linear, lambda *given: experts(*given, **OAI)], ids=["linear", "experts"])
@pytest.mark.parametrize(("format", "block"), [("fp8", None), *KINDS.values()], ids=["fp8", *KINDS])
def test_a_loader_fills_an_open_layer_tensor_by_tensor(device, make, format, block):
    source, x = torch.nn.Sequential(make(format, block, device)), operand((3, 256), BF16, device)
    layer, state = make(format, block, "meta"), source.state_dict()
    layer.open()
    assert {key[2:] for key in state} == {key for key, _ in (*layer.named_parameters(), *layer.named_buffers())}
    for key, value in state.items():
        assert (getattr(layer, key[2:]).shape, getattr(layer, key[2:]).dtype) == (value.shape, value.dtype)
        setattr(layer, key[2:], value if key[2:] in layer._buffers else torch.nn.Parameter(value, False))
    assert same_bits(call(layer, x), call(source[0], x))
    layer.close()
    assert same_bits(call(layer, x), call(source[0], x))
    assert all(name.endswith("bias") for name, _ in layer.named_parameters())
