"""`convert`."""

import copy
import io
import warnings

import pytest
import torch
from models import CONFIGS, OTHER_EXPERTS, assert_similar, logits, small_model, transformers
from support import BF16, FP8, FP32, compiled
from torch import nn
from torch.nn.utils import prune

import finegemm as fg
from finegemm import reference

pytestmark = pytest.mark.filterwarnings("ignore:finegemm. .* stayed as they were", "ignore:.* is being trained")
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
    parts = {"first": shared, "again": shared, "own": Scaled(8, 8), "patched": nn.Linear(8, 8), "gate": nn.Linear(8, 2)}
    parts |= {
        "experts": nn.ModuleList([nn.Linear(8, 8)]),
        "pruned": prune.identity(nn.Linear(8, 8), "weight"),
        "wide": nn.Linear(8, 8).double(),
        "attention": nn.MultiheadAttention(8, 1),
    }
    model = nn.ModuleDict(parts | {"gelu": small_model("qwen3_moe", hidden_act="gelu").model.layers[0].mlp.experts})
    model.patched.forward = torch.relu
    reasons = fg.nn.skipped(fg.convert(model))
    words = {
        "own": "Scaled",
        "patched": "`forward` was replaced",
        "pruned": "also holds weight_orig",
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
            return self.called(x.to(self.called.weight.device, self.called.weight.dtype)) @ self.read.weight.float()

    assert fg.nn.skipped(fg.convert(Reader())) == {"read": "its parent reads the weight itself"}
    rwkv = transformers.RwkvModel(transformers.RwkvConfig(vocab_size=8, hidden_size=32, num_hidden_layers=2))
    assert {name[9:] for name in fg.nn.skipped(fg.convert(rwkv))} == {"attention.output", "feed_forward.value"}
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
    model = nn.Sequential(nn.Linear(128, 96), nn.Linear(96, 128), fg.nn.Experts(2, 128, 160))
    assert fg.nn.skipped(fg.convert(model, format="int4")) == {
        "1": "its K is 96, but int4 in blocks of (1, 128) needs a multiple of 128 columns",
        "2": "its K is 160, but int4 in blocks of (1, 128) needs a multiple of 128 columns",
    }
    fg.convert(model, format="mxfp8", skip="0")
    assert [layer.format for layer in model] == ["int4", "mxfp8", "mxfp8"]


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_llama_4_experts_multiply_only_the_tokens_that_are_routed_to_them(device, format):
    sizes = {"hidden_size": 256, "intermediate_size": 128, "num_local_experts": 4, "num_experts_per_tok": 2}
    plain = transformers.models.llama4.modeling_llama4.Llama4TextMoe(transformers.Llama4TextConfig(**sizes))
    for weight in plain.to(device).requires_grad_(False).experts.parameters():
        weight.normal_(std=0.1)
    block, x = fg.convert(copy.deepcopy(plain), skip="shared_expert", format=format), torch.randn(9, 256, device=device)
    assert isinstance(block.experts, fg.nn.Experts)
    plain.experts.is_transposed = True  # for round_weights
    round_weights(plain.experts, format, (128, 128) if format == "fp8" else None)
    (found, _), (expected, _) = block(x), plain(x)
    torch.testing.assert_close(found, expected, rtol=0, atol=expected.abs().max() / (12 if format == "fp8" else 100))
    assert_similar(compiled(block, device)(x)[0], found, 0.03)
    block.experts.held("down_proj").scales[0] = 255 if format == "mxfp4" else torch.nan
    assert torch.equal(block(x)[0].isnan().any(1), plain.router(x)[0][:, 0] > 0)


def test_projections_of_one_input_share_their_global_scale(device):
    plain = small_model("qwen3_moe", num_hidden_layers=1).to(device).requires_grad_(False)
    attention, experts = plain.model.layers[0].self_attn, plain.model.layers[0].mlp.experts
    attention.k_proj.weight.mul_(5), experts.gate_up_proj[1, -1].mul_(3)
    block = fg.convert(copy.deepcopy(plain), format="nvfp4").model.layers[0]
    names = "q_proj", "k_proj", "v_proj"
    for found, joined in (
        ([getattr(block.self_attn, x).held("weight") for x in names], [getattr(attention, x).weight for x in names]),
        ([block.mlp.experts.held(x) for x in ("gate_proj", "up_proj")], [experts.gate_up_proj]),
        ([block.self_attn.o_proj.held("weight")], [attention.o_proj.weight]),
    ):
        expected = reference.quantize(torch.cat(joined), format="nvfp4")
        assert torch.equal(torch.cat([x.data for x in found], -2), expected.data)
        torch.testing.assert_close(torch.cat([x.dequantize() for x in found], -2), expected.dequantize())
        assert all(torch.equal(x.global_divisor, found[0].global_divisor) for x in found)


def test_hooks_go_with_the_layer():
    model, x, seen = nn.Sequential(nn.Linear(8, 8)), torch.randn(2, 8, requires_grad=True), []
    expected = fg.convert(copy.deepcopy(model))(2 * x)
    handles = (
        model[0].register_forward_pre_hook(lambda _, given, keywords: ((2 * given[0],), keywords), with_kwargs=True),
        model[0].register_forward_hook(lambda module, _, y: seen.append(type(module)) or -y),
        model[0].register_full_backward_hook(lambda *_: seen.append("backward")),
    )
    (found := fg.convert(model)(x)).sum().backward()
    assert torch.equal(found, -expected)
    assert seen == [fg.nn.Linear, "backward"]
    for handle in handles:
        handle.remove()
    assert torch.equal(model(2 * x), expected)


def test_falcons_subclass_is_a_plain_linear_layer():
    sizes = {"vocab_size": 256, "hidden_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2, "bias": True}
    expected = logits(model := transformers.FalconForCausalLM(transformers.FalconConfig(**sizes)).eval())
    assert fg.nn.skipped(fg.convert(model, format="int8")) == {"lm_head": TIED}
    assert_similar(logits(model), expected, 0.02)


def test_a_task_head_stays_for_peft_to_train():
    config = small_model("qwen3", num_hidden_layers=1).config
    assert fg.nn.skipped(fg.convert(transformers.Qwen3ForSequenceClassification(config))).keys() == {"score"}


def test_warns_if_much_stays_and_says_why():
    def model(**changes):
        return small_model("qwen3_moe", num_hidden_layers=1, vocab_size=4000, tie_word_embeddings=True, **changes)

    with pytest.warns(UserWarning, match=r"53% of .*\n  53% in 1 such as model.layers.0.mlp.experts: .* activation"):
        fg.convert(model(hidden_act="relu"))
    with pytest.warns(UserWarning, match="90% in 1 such as 0: it is a Conv2d"):
        fg.convert(nn.Sequential(nn.Conv2d(8, 8, 3), nn.Linear(8, 8)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        warnings.simplefilter("ignore", fg.SlowPathWarning)
        fg.convert(model()), fg.convert(model(hidden_act="relu"), skip="experts")
        fg.convert(model(), skip=lambda name, module: True)


@pytest.mark.parametrize("calls_train", [False, True])
def test_warns_once_when_frozen_layers_are_to_be_trained(calls_train, recwarn):
    def count():
        return sum("1 of its layers are frozen" in str(x.message) for x in recwarn)

    warnings.simplefilter("always")
    frozen, master = (
        fg.convert(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), training) for training in (False, True)
    )
    frozen(torch.ones(8)), master.train()(torch.ones(8)).sum().backward()
    torch.save(frozen, io.BytesIO())
    assert count() == 0
    for _ in range(2):
        frozen.train() if calls_train else frozen(torch.ones(8)).sum().backward()
    assert count() == 1
