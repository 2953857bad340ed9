"""`convert`."""

import copy

import pytest
import torch
from models import CONFIGS, assert_similar, logits, small_model
from support import FP8, compiled
from torch import nn

import finegemm as fg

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
    assert model.first.weight.dtype == model.experts[0].weight.dtype == FP8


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
