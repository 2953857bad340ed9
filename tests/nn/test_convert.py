"""`convert`."""

import copy

import pytest
import torch
from models import CONFIGS, OTHER_EXPERTS, assert_similar, logits, small_model
from support import BF16, FP8, FP32, compiled
from torch import nn

import finegemm as fg
from finegemm import reference

TIED, ROUTER = "its weight is tied to another module's", "it is a router"


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_models(device, kind, training):
    model = small_model(kind).to(device)
    expected, parameters, keys = logits(model), list(model.parameters()), model.state_dict().keys()
    assert fg.convert(model, training) is model
    assert_similar(logits(model), expected)
    assert fg.nn.skipped(model) == ({"lm_head": TIED} if kind in ("gpt2", "bloom", "llama") else {})
    assert sum(isinstance(module, fg.nn.Experts) for module in model.modules()) == sum("gate_up" in key for key in keys)
    if training:
        assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
        tokens = torch.arange(9, device=device)[None]
        model.train()(tokens, labels=tokens).loss.backward()
        assert all(parameter.grad.isfinite().all() for parameter in parameters)
        assert torch.equal(logits(model.eval()), logits(copy.deepcopy(model)))
    fg.convert(model)
    assert not any(
        p.ndim > 1 for m in model.modules() if isinstance(m, fg.nn.Linear | fg.nn.Experts) for p in m.parameters()
    )
    assert_similar(logits(model), expected)


def test_a_converted_model_compiles_whole(device):
    model = fg.convert(small_model("qwen3_moe", num_hidden_layers=1).to(device))
    with torch.no_grad():
        found = compiled(lambda tokens: model(tokens, use_cache=False).logits, device)(
            torch.arange(24, device=device).view(2, 12) * 7
        )
    assert_similar(found, logits(model), 0.06)


def test_conv1d_keeps_its_shape_in_the_state_dict():
    plain = small_model("gpt2")
    model = fg.convert(small_model("gpt2"))
    model.load_state_dict(plain.state_dict())
    assert model.transformer.h[0].mlp.c_fc.weight.shape == (256, 1024)
    assert torch.equal(logits(model), logits(fg.convert(plain)))


def test_says_what_it_skips_and_why():
    class Scaled(nn.Linear):
        pass

    shared = nn.Linear(8, 8)
    parts = {"first": shared, "again": shared, "own": Scaled(8, 8), "hooked": nn.Linear(8, 8), "gate": nn.Linear(8, 2)}
    parts |= {
        "experts": nn.ModuleList([nn.Linear(8, 8)]),
        "wide": nn.Linear(8, 8).double(),
        "attention": nn.MultiheadAttention(8, 1),
    }
    model = nn.ModuleDict(parts | {"gelu": small_model("qwen3_moe", hidden_act="gelu").model.layers[0].mlp.experts})
    model.hooked.register_forward_hook(lambda *arguments: None)
    reasons = fg.nn.skipped(fg.convert(model))
    words = {
        "own": "Scaled",
        "hooked": "hooks",
        "gate": ROUTER,
        "wide": "float64",
        "attention.out_proj": "parent",
        "gelu": "activation",
    }
    assert reasons.keys() == words.keys()
    assert all(word in reasons[name] for name, word in words.items())
    assert model.first is model.again
    assert model.state_dict()["first.weight"].dtype == model.state_dict()["experts.0.weight"].dtype == FP8


def test_layers_whose_weight_is_read_from_outside_stay():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called = nn.Linear(8, 8), nn.Linear(8, 8)
            nn.init.zeros_(self.called.weight)

        def forward(self, x):
            return self.called(x.to(self.called.weight.device)) @ self.read.weight.float()

    assert fg.nn.skipped(fg.convert(Reader())) == {"read": "its parent reads the weight itself"}
    assert len(fg.nn.skipped(fg.convert(nn.TransformerEncoderLayer(8, 1)))) == 3
    assert len(fg.nn.skipped(fg.convert(small_model("bloom", slow_but_exact=True, pretraining_tp=2)))) == 5


@pytest.mark.parametrize(
    ("skip", "count"),
    [("lm_head", 1), (["layers.0.*_proj", "down_proj"], 8), ("mlp", 6), (lambda name, m: "q_" in name, 2)],
)
def test_skip(skip, count):
    model = fg.convert(small_model("qwen3"), skip=skip)
    assert len(fg.nn.skipped(model)) == count == sum(type(module) is nn.Linear for module in model.modules())


def test_refusals_change_nothing():
    model = nn.Sequential(nn.Linear(8, 8), fg.nn.Linear(8, 8, trainable=False))
    for call, message in (
        (lambda: fg.convert(model, skip="lm_haed"), "'lm_haed', which is no part"),
        (lambda: fg.convert(model, skip=[model[0]]), "skip holds a Linear"),
        (lambda: fg.convert(model, training=True), "1 has only FP8 weights"),
        (lambda: fg.convert(model.state_dict()), "expected a torch.nn.Module"),
        (lambda: fg.nn.skipped(model), "not given to convert"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    assert type(model[0]) is nn.Linear


@torch.no_grad()
def round_weights(module, format, block=None):
    """In place, to the values that the format holds."""
    for child in module.modules():
        transposed = getattr(child, "is_transposed", False) or type(child).__name__ == "Conv1D"
        for name, w in child.named_parameters(recurse=False):
            if w.ndim == 3 or (name == "weight" and (transposed or type(child) is nn.Linear)):
                w = w.mT if transposed else w
                w.copy_(reference.quantize(w, block, format=format).dequantize())
    return module


@pytest.mark.parametrize(
    ("kind", "format"), [("gpt2", "int4"), ("qwen3_moe", "int8"), ("gpt_oss", "mxfp4"), ("deepseek_v4", "mxfp4")]
)
def test_a_model_in_another_format_gives_the_logits_of_its_rounded_weights(device, kind, format):
    plain = small_model(kind, FP32, tie_word_embeddings=False, num_hidden_layers=1).to(device)
    model = fg.convert(copy.deepcopy(plain), format=format)
    assert {m.format for m in model.modules() if isinstance(m, fg.nn.Linear | fg.nn.Experts)} == {format}
    assert all(name.endswith("o_a_proj") for name in fg.nn.skipped(model))  # DeepSeek-V4's subclass
    found, state = logits(model), copy.deepcopy(model.state_dict())
    for other in plain.state_dict(), state:
        for layer in model.modules():
            if isinstance(layer, fg.nn.Linear | fg.nn.Experts):
                layer.reset_parameters()
        model.load_state_dict(other)
        assert torch.equal(logits(model), found)
    assert_similar(found, logits(round_weights(plain, format)), 0.02)


@pytest.mark.parametrize("kind", OTHER_EXPERTS)
def test_experts_with_biases_and_clamps_run_whole_in_moe(device, kind):
    plain = small_model(kind, FP32).model.layers[0].mlp.experts.to(device)
    plain.limit = 0.3  # transformers 5.17 does not take gpt-oss's from the config
    layer, x = fg.convert(plain, format="mxfp4"), torch.randn(20, 256, device=device).to(BF16)
    weights, ids = torch.rand(20, 3, device=device).topk(2)
    assert (layer.activation, layer.swiglu_limit) == ("swiglu_oai" if kind == "gpt_oss" else "swiglu", 0.3)
    with torch.no_grad():
        expected = round_weights(plain, "mxfp4")(x.float(), ids, weights)
    torch.testing.assert_close(layer(x, ids, weights).float(), expected, rtol=2**-6, atol=expected.abs().max() / 200)


def test_experts_are_known_by_what_their_gate_does():
    def experts(kind, **changes):
        return small_model(kind, num_hidden_layers=1, **changes).model.layers[0].mlp.experts

    v4 = small_model("deepseek_v4").model.layers[0].mlp.experts
    late = copy.deepcopy(v4)  # it clamps after the activation, as Step3.7 does
    late._apply_gate = lambda x: (
        nn.functional.silu(x.chunk(2, -1)[0]).clamp(max=0.3) * x.chunk(2, -1)[1].clamp(-0.3, 0.3)
    )
    parts = {"v4": v4, "late": late, "oss": experts("gpt_oss"), "alpha": experts("gpt_oss")}
    parts["alpha"].alpha = 1.7
    model = nn.ModuleDict(parts | {"geglu": experts("qwen3_moe", hidden_act="gelu_pytorch_tanh")})
    assert fg.nn.skipped(fg.convert(model, training=True)).keys() == {"late", "oss", "alpha", "geglu"}
    assert "training needs" in fg.nn.skipped(model)["oss"]
    assert fg.nn.skipped(fg.convert(model)).keys() == {"late", "alpha"}
    assert (model.v4.swiglu_limit, model.geglu.activation) == (0.3, "geglu")


def test_layers_that_do_not_fit_the_format_stay_for_another():
    class Sized(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(128, 8)

        def forward(self, x):
            return self.inner(x.view(-1, self.inner.weight.shape[1]))

    model = nn.Sequential(nn.Linear(128, 96), nn.Linear(96, 128), fg.nn.Experts(2, 128, 160), Sized())
    assert fg.nn.skipped(fg.convert(model, format="int4")) == {
        "1": "its K is 96, but int4 in blocks of (1, 128) needs a multiple of 128 columns",
        "2": "its K is 160, but int4 in blocks of (1, 128) needs a multiple of 128 columns",
        "3.inner": "its parent reads the weight itself",
    }
    fg.convert(model, format="mxfp8", skip="0")
    assert [layer.format for layer in (*model[:3], model[3].inner)] == ["int4", "mxfp8", "mxfp8", "mxfp8"]
