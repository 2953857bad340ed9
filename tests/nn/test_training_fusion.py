"""Trainable projections of one input share its FP8 form, and a gated MLP saves only FP8."""

import copy
import io

import pytest
import torch
from models import apart, assert_similar, logits, small_model
from support import BF16, FP8, FP16, FP32, FP64, compiled, norm_for, operand, same_bits

import finegemm as fg
from finegemm import reference

TOKENS = 24


def trainable(device, kind="qwen3", recipe=None, **changes):
    model = small_model(kind, **{"num_hidden_layers": 1, "num_key_value_heads": 1} | changes).to(device).train()
    return fg.convert(model, training=True, skip="lm_head", recipe=recipe)


def step(model):
    tokens = torch.arange(TOKENS, device=model.device).view(2, -1) * 7
    result = model(tokens, labels=tokens)
    model.zero_grad(), result.loss.backward()
    return [result.logits.detach(), *(x.grad for x in model.parameters())]


def saved_by(function, *arguments):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function(*arguments)
    return saved


def saved_inputs(model):
    """The widths of the activations that are saved for the weights' gradients, and of the gates and up values."""
    shapes = [x.shape for x in saved_by(step, model) if x.dtype == FP8 and TOKENS in x.shape]
    return sorted(shape.numel() // TOKENS for shape in shapes)


@pytest.mark.parametrize(
    ("changes", "widths"),
    [
        ({"intermediate_size": 384}, [256, 256, 256, 384, 768]),
        ({"intermediate_size": 384, "recipe": "square_inputs"}, [256, 256, 256, 384, 768]),
        ({"intermediate_size": 200}, [200, 256, 256, 256]),
        ({"intermediate_size": 384, "hidden_act": "gelu"}, [256, 256, 256, 384]),
        ({"intermediate_size": 384, "kind": "llama", "mlp_bias": True, "attention_bias": True}, [256, 256, 256, 384]),
    ],
    ids=["plain", "square inputs", "partial block", "gelu", "biases"],
)
def test_one_input_is_saved_once(device, changes, widths):
    model = trainable(device, **changes)
    assert saved_inputs(model) == widths
    found = step(model)
    with apart():
        assert len(saved_inputs(model)) == 7
        expected = step(model)
    for result, other in zip(found, expected, strict=True):
        assert_similar(result, other, 0.1 if other.norm() > 1e-3 else 1)  # the keys' bias has no true gradient


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable")
def test_the_same_bits_with_checkpointing_and_without_gradients(device, reentrant):
    model = trainable(device, use_cache=False)
    expected = step(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.autograd.set_multithreading_enabled(False), fg.nn.quantized_once(model):
        assert all(map(same_bits, step(model), expected))
    assert same_bits(logits(model.eval()), expected[0])


@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"])
@pytest.mark.parametrize(
    "name",
    ["self_attn.k_proj", "self_attn.k_norm", "post_attention_layernorm", "mlp.up_proj", "mlp.act_fn", "mlp.down_proj"],
)
def test_a_hook_is_called(name, kind):
    model, calls = trainable("cpu"), []
    getattr(model.model.layers[0].get_submodule(name), f"register_{kind}")(lambda *_: calls.append(1))
    step(model)
    assert calls == [1]


@pytest.mark.parametrize("training", [False, True], ids=["frozen", "trainable"])
def test_norms_run_on_torchs_kernel_with_the_models_own_gradients(device, monkeypatch, training):
    model = small_model("qwen3", num_hidden_layers=1).to(device).train()
    fg.convert(model, training=training, skip="lm_head")
    rms_norm, widths = torch.rms_norm, []
    monkeypatch.setattr(torch, "rms_norm", lambda x, *rest: widths.append(x.shape[-1]) or rms_norm(x, *rest))
    found = step(model)
    with apart():
        expected = step(model)
    assert widths == [256, 128, 128, 256]
    for result, other in zip(found, expected, strict=True):
        assert_similar(result, other, 0.1)


def test_copies_stay_fused_and_freezing_fuses_anew():
    model = trainable("cpu", recipe="square_inputs")
    torch.save(model, file := io.BytesIO())
    for twin in copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert all(map(same_bits, step(twin), step(model)))
    fg.convert(model.eval(), skip="lm_head")
    with fg.monitor() as report:
        logits(model)
    assert sum(row.calls for row in report.rows if row.operation == "matmul") == 4


@pytest.mark.parametrize("name", ["self_attn", "mlp"])
def test_compiled(device, name):
    branch, x = getattr(trainable(device).model.layers[0], name), operand((1, 151, 256), BF16, device).requires_grad_()
    angles = x.new_ones(2, 1, 151, 128).unbind()
    if name == "mlp":  # attention takes long to compile for any number of tokens
        torch._dynamo.maybe_mark_dynamic(x, 1)

    def call(x):
        return branch(x) if name == "mlp" else branch(x, angles, None)[0]

    def step(f, x):
        return [y := f(x), *torch.autograd.grad(y, (x, *branch.parameters()), x.detach())]

    for result, other in zip(step(function := compiled(call, device), x), step(call, x), strict=True):
        assert_similar(result, other, 0.1)
    if name == "mlp":
        x = operand((1, 133, 256), BF16, device).requires_grad_()
        # On autograd's own thread, the compiled backward pass would not have this one's back end.
        with torch.compiler.set_stance("fail_on_recompile"), torch.autograd.set_multithreading_enabled(False):
            assert all(map(same_bits, step(function, x), step(call, x)))


@pytest.mark.parametrize(
    ("pair", "frozen", "is_compiled"),
    [(False, False, False), (True, False, False), (False, True, False), (True, True, False), (True, True, True)],
)
def test_mlp_saves_only_fp8(device, pair, frozen, is_compiled):
    x, bias = operand((2, 70, 256), BF16, device).requires_grad_(), operand((256,), FP32, device).requires_grad_()
    masters = [(operand(shape, BF16, device) / 16).requires_grad_(not frozen) for shape in ((256, 256), (256, 128))]
    gate_up, down = (fg.quantize(w, (128, 128)) if frozen else w for w in masters)
    gate_up, leaves = (gate_up[:128], gate_up[128:]) if pair else gate_up, [x, bias, *masters * (not frozen)]

    def ours(x, gate_up):
        return fg.mlp(x, gate_up, down, residual=x, down_bias=bias, swiglu_limit=3, fp8=True)

    if not is_compiled:
        assert {y.dtype for y in saved_by(ours, x, gate_up) if y.numel() > 1000} == {FP8}
    found, upstream = (compiled(ours, device) if is_compiled else ours)(x, gate_up), operand(x.shape, BF16, device)
    exact = reference.swiglu(*(x.double() @ masters[0].double().mT).chunk(2, -1), 3) @ masters[1].double().mT + bias
    assert_similar(found - x, exact, 0.08)
    gradients = (torch.autograd.grad(y, leaves, upstream.to(y.dtype)) for y in (found, exact + x))
    for result, right in zip(*gradients, strict=True):
        assert_similar(result, right, 0.09)


def test_mlp_with_a_norm_saves_its_input_too(device):
    x, (weight, eps) = operand((70, 256), BF16, device).requires_grad_(), norm_for(256, BF16, device)
    gate_up, down = (operand(shape, BF16, device).requires_grad_() for shape in ((256, 256), (256, 128)))
    saved = saved_by(lambda: fg.mlp(x, gate_up, down, rms_norm=(weight, eps), fp8=True))
    assert [y.data_ptr() for y in saved if y.numel() > 1000 and y.dtype != FP8] == [x.data_ptr()]


@pytest.mark.parametrize(
    ("shape", "inner", "dtype"),
    [((128,), 128, FP64), ((0, 128), 128, BF16), ((3, 128), 0, BF16), ((3, 0), 128, BF16), ((3, 72), 128, FP16)],
    ids=str,
)
def test_mlps_gradients_in_odd_shapes_and_types(device, shape, inner, dtype):
    shapes = shape, (inner, shape[-1]), (inner, shape[-1]), (shape[-1], inner)
    x, gate, up, down = leaves = [(operand(y, dtype, device) / 4).requires_grad_() for y in shapes]
    found = fg.mlp(x, (gate, up), down, fp8=True)
    exact = reference.swiglu(x.double() @ gate.double().mT, x.double() @ up.double().mT, None) @ down.double().mT
    for result, right in zip(*(torch.autograd.grad(y.square().sum(), leaves) for y in (found, exact)), strict=True):
        assert_similar(result, right, 0.15)
