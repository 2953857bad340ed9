"""Linear and Experts."""

import copy
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import BF16, FP8, FP16, FP32, assert_right, compiled, ends_of, operand, replayed, same_bits
from torch.utils.checkpoint import checkpoint

import finegemm as fg
from finegemm import reference
from finegemm.reference import quantize

BLOCK = 128, 128
LAYERS = pytest.mark.parametrize("kind", ["linear", "experts", "sorted experts"])


def case(kind, device, tokens=150, inner=128, dtype=BF16, **keywords):
    """A layer, its input, and the function that calls a layer like it."""
    x = operand((tokens, 256), dtype, device)
    if kind == "linear":
        return fg.nn.Linear(256, inner + 8, device=device, dtype=dtype, **keywords), x, lambda layer, x: layer(x)
    layer = fg.nn.Experts(3, 256, inner, device, dtype, **keywords)
    if kind == "sorted experts":
        offs = ends_of([tokens // 10, 0, tokens // 2], device)
        return layer, x, lambda layer, x: layer(x, offs=offs)
    ids, weights = torch.randint(-1, 4, (999, 2), device=device), torch.rand(999, 2, device=device)
    return layer, x, lambda layer, x: layer(x, ids[: x.shape[0]], weights[: x.shape[0]])


def gradients(function, layer, x):
    result = function(layer, x := x.detach().requires_grad_())
    upstream = torch.arange(result.numel(), device=x.device).view_as(result).sin().to(result.dtype)
    return result, *torch.autograd.grad(result, (x, *layer.parameters()), upstream)


def assert_near(found, expected, share):
    for result, exact in zip(found, expected, strict=True):
        assert result.shape == exact.shape
        assert (result.double() - exact).norm() <= share * exact.norm()


@given(
    sides=st.tuples(st.integers(0, 200), st.integers(1, 200), st.integers(1, 200)),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    switches=st.tuples(*[st.booleans()] * 3),
    recipe=st.sampled_from([("deepseek", (128, 1)), ("square_inputs", BLOCK)]),
)
def test_linear_runs_three_products_by_the_recipe(device, sides, dtype, switches, recipe):
    (tokens, n, k), (bias, transposed, keeps) = sides, switches
    layer = fg.nn.Linear(k, n, bias, device, dtype, recipe=recipe[0])
    if transposed:  # as GPT-2 has it
        layer.weight, layer.transposed = torch.nn.Parameter(layer.weight.detach().mT.contiguous()), True
    layer.keeps_weights = keeps
    x, dy = operand((tokens, k), dtype, device).requires_grad_(), operand((tokens, n), dtype, device)
    (y := layer(x[None])).backward(dy[None])
    with torch.no_grad():
        w, dw = (each.mT if transposed else each for each in (layer.weight, layer.weight.grad))
        assert (y.dtype, x.grad.dtype, dw.dtype) == (dtype,) * 3
        assert_right(y[0], quantize(x), quantize(w, BLOCK).mT, layer.bias)
        assert_right(x.grad, quantize(dy), quantize(w, BLOCK))
        assert_right(dw, quantize(dy, (128, 1)).mT, quantize(x, recipe[1]))
        assert not bias or torch.allclose(layer.bias.grad.float(), dy.float().sum(0), rtol=2**-7, atol=1e-3)


def test_linear_starts_as_torchs():
    ours = fg.nn.Linear(40, 24)
    torch.manual_seed(0)
    torch.testing.assert_close(ours.state_dict(), torch.nn.Linear(40, 24).state_dict())


@pytest.mark.parametrize("shape", [(256,), (0, 256), (2, 3, 256)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_linear_for_inference(device, shape, dtype):
    plain, x = torch.nn.Linear(256, 136, device=device, dtype=dtype), operand(shape, dtype, device)
    y = fg.convert(plain)(x)
    assert (y.shape, y.dtype, y.requires_grad) == ((*shape[:-1], 136), dtype, False)
    assert_right(
        y.view(-1, 136), quantize(x.view(-1, 256)), quantize(plain.weight.detach(), BLOCK).mT, plain.bias.detach()
    )


def exact_experts(limit):
    def forward(layer, x, ids=None, weights=None, offs=None):
        if offs is not None:
            ids = torch.searchsorted(offs, torch.arange(len(x), device=x.device).int(), right=True)[:, None]
            weights = torch.ones_like(ids)
        each = reference.swiglu(*(x @ layer.gate_up_proj.mT).chunk(2, -1), limit) @ layer.down_proj.mT
        shares = ((ids == torch.arange(3, device=x.device)[:, None, None]) * weights).sum(2, keepdim=True)
        return (shares * each).sum(0)

    return forward


@pytest.mark.parametrize(
    ("inner", "limit", "recipe"), [(128, None, "deepseek"), (256, 2.0, "square_inputs"), (72, None, "deepseek")]
)
@pytest.mark.parametrize("kind", ["experts", "sorted experts"])
def test_experts_and_their_gradients(device, kind, inner, limit, recipe):
    layer, x, call = case(kind, device, inner=inner, swiglu_limit=limit, recipe=recipe)
    exact = copy.deepcopy(layer).double()
    exact.forward = lambda *arguments, **keywords: exact_experts(limit)(exact, *arguments, **keywords)
    found, expected = gradients(call, layer, x), gradients(call, exact, x.double())
    assert_near(found, expected, 0.09)
    assert all((result[right == 0] == 0).all() for result, right in zip(found[:2], expected, strict=False))
    assert kind == "experts" or not found[2][1].any()
    assert_near([call(fg.convert(layer), x)], expected[:1], 0.08)


def test_routing_weights_get_gradients(device):
    (layer, x, _), ids = case("experts", device), torch.randint(-1, 3, (150, 2), device=device)
    weights, exact = torch.rand(150, 2, device=device, requires_grad=True), copy.deepcopy(layer).double()
    results = layer(x, ids, weights), exact_experts(None)(exact, x.double(), ids, weights)
    assert_near(*(torch.autograd.grad(y, weights, x.to(y.dtype)) for y in results), 0.08)


@LAYERS
def test_only_fp8_activations_are_saved(device, kind):
    (layer, x, call), saved = case(kind, device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        call(layer, x.requires_grad_())
    assert {tensor.dtype for tensor in saved if tensor.numel() > 2000} == {FP8}


@LAYERS
@pytest.mark.parametrize("wanted", range(3))
def test_any_gradient_alone_is_the_same(device, kind, wanted):
    layer, x, call = case(kind, device)
    expected, layer.keeps_weights = gradients(call, layer, x)[1 + wanted], False
    target = [x, *layer.requires_grad_(False).parameters()][wanted].requires_grad_()
    result = call(layer, x)
    result.backward(torch.arange(result.numel(), device=device).view_as(result).sin().to(BF16))
    assert same_bits(target.grad, expected)


@LAYERS
def test_no_tokens_give_zero_gradients(device, kind):
    layer, x, call = case(kind, device, tokens=0)
    assert not any(tensor.any() for tensor in gradients(call, layer, x))


@LAYERS
def test_an_input_gets_its_gradient_through_fp8_weights(device, kind):
    layer, x, call = case(kind, device)
    frozen, x = fg.convert(copy.deepcopy(layer)), x.requires_grad_()
    assert_near(*(torch.autograd.grad(call(each, x).square().sum(), x) for each in (frozen, layer)), 0.1)


@LAYERS
@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_and_checkpointing(device, kind, reentrant):
    (layer, x, call), results = case(kind, device, dtype=FP32), []
    for run in lambda x: call(layer, x), lambda x: checkpoint(call, layer, x, use_reentrant=reentrant):
        layer.zero_grad()
        with torch.autocast(device.type, BF16):
            y = run(x.requires_grad_())
        with torch.autograd.set_multithreading_enabled(False):  # so that the second forward pass has these settings
            y.float().square().sum().backward()
        results.append([y, *(parameter.grad for parameter in layer.parameters())])
    assert [tensor.dtype for tensor in results[0]] == [BF16, FP32, FP32]
    assert all(map(same_bits, *results))


@LAYERS
@pytest.mark.parametrize("trainable", [False, True])
def test_compiled_for_any_number_of_tokens(device, kind, trainable):
    layer, _, call = case(kind, device, trainable=trainable)
    function = compiled(call, device, dynamic=True)
    for tokens in 151, 291, 133:  # a count that needs no padding may take one more graph
        x = operand((tokens, 256), BF16, device)
        with torch.compiler.set_stance("default" if tokens == 151 else "fail_on_recompile"):
            found, expected = (gradients(f, layer, x) if trainable else [f(layer, x)] for f in (function, call))
        assert_near(found, [tensor.double() for tensor in expected], 0.02 if trainable else 0)


@LAYERS
@pytest.mark.parametrize("trainable", [False, True])
def test_under_a_cuda_graph(device, kind, trainable):
    (layer, x, call), results = case(kind, device, trainable=trainable), []

    def step():
        return [y.detach() for y in (gradients(call, layer, x) if trainable else [call(layer, x)])]

    run = replayed(lambda: results.append(step()), device)
    x.neg_()
    run()
    assert all(map(same_bits, results[-1], step()))


@LAYERS
def test_fp8_weights_survive(device, kind):
    layer, x, call = case(kind, device, inner=200, trainable=False)
    expected, before, stream = call(layer, x), copy.deepcopy(layer.state_dict()), io.BytesIO()
    moved = torch.nn.Sequential(copy.deepcopy(layer)).float().type(torch.float64).cpu().to(device, BF16)[0]
    torch.save(layer.state_dict(), stream)
    filled, assigned = (case(kind, device, inner=200, trainable=False)[0] for _ in range(2))
    filled.load_state_dict(torch.load(io.BytesIO(stream.getvalue()), weights_only=True))
    assigned.to("meta").load_state_dict(before, assign=True)
    for other in moved, filled, assigned:
        assert all(same_bits(tensor, before[key]) for key, tensor in other.state_dict().items())
        assert same_bits(call(other, x), expected)


def test_keys_and_sizes_are_those_of_published_checkpoints():
    linear, experts = (
        fg.nn.Linear(7168, 576, False, "meta", trainable=False),
        fg.nn.Experts(2, 256, 200, trainable=False),
    )
    assert {key: (x.dtype, *x.shape) for key, x in linear.state_dict().items()} == {
        "weight": (FP8, 576, 7168),
        "weight_scale_inv": (FP32, 5, 56),
    }
    assert sum(x.nbytes for x in linear.buffers()) < 0.501 * 2 * 7168 * 576
    matrices = [f"{i}.{name}_proj.weight" for i in range(2) for name in ("gate", "up", "down")]
    assert set(experts.state_dict()) == {key + end for key in matrices for end in ("", "_scale_inv")}
    assert set(fg.nn.Experts(2, 256, 200).state_dict()) == set(matrices)


@LAYERS
def test_either_form_loads_into_the_other(device, kind):
    master, x, call = case(kind, device, dtype=FP32)
    frozen, widened = (case(kind, device, dtype=FP32, trainable=trainable)[0] for trainable in (False, True))
    for state in master.state_dict(), dict(master.named_parameters()):
        frozen.reset_parameters(), frozen.load_state_dict(state)
        assert same_bits(call(frozen, x), call(fg.convert(copy.deepcopy(master)), x))
    widened.load_state_dict(frozen.state_dict())
    assert_near(widened.parameters(), master.parameters(), 0.03)


@pytest.mark.parametrize("trainable", [False, True])
def test_refusals(trainable):
    layer, experts = fg.nn.Linear(256, 8, False, trainable=trainable), fg.nn.Experts(2, 8, 8, trainable=trainable)
    state, x, two = fg.nn.Linear(256, 8, False, trainable=False).state_dict(), torch.ones(3, 8), torch.ones(2).int()
    for call, message in (
        (lambda: layer.load_state_dict({"weight": state["weight"]}), "weight is FP8, but its scales are missing"),
        (lambda: layer.load_state_dict(state | {"weight_scale_inv": torch.ones(2, 1)}), r"of shape \(1, 2\)"),
        (lambda: experts.load_state_dict({}), "Missing key.*1.down_proj.weight"),
        (lambda: fg.nn.Experts(2, 8, 8, swiglu_limit=0), "swiglu_limit is 0"),
        (lambda: fg.nn.Linear(8, 8, recipe="fast"), "recipe is 'fast'; expected 'deepseek' or 'square_inputs'"),
        (lambda: fg.convert(layer, recipe="deepseek"), "frozen weights get no gradient"),
        (lambda: layer(x), "expected 256 features"),
        (lambda: layer(x.double()), "the input is torch.float64"),
        (lambda: experts(x), "expected expert_ids and expert_weights, or else offs"),
        (lambda: experts(x, offs=two[:1]), r"expected \(2\)"),
        (lambda: experts(x, two[None], x), "expert_ids has shape"),
    ):
        with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
            call()
