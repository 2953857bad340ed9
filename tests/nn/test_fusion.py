"""Converted models run their projections, norms and residuals as fused operations, unless something is in the way."""

import copy
import functools
import gc
import io
import weakref

import pytest
import torch
from models import apart, assert_similar, logits, logits_apart, safetensors, small_model, transformers
from models import with_uneven_vectors as uneven
from support import BF16, FP16, FP32, replayed, same_bits
from torch import nn
from torch.nn.utils.parametrize import register_parametrization

import finegemm as fg
from finegemm.ops import matmul, mlp

pytestmark = pytest.mark.filterwarnings("ignore:finegemm")

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
FORMATS = {name: {"format": name} for name in ("fp8", "mxfp8", "mxfp4", "nvfp4", "int4", "int8")}
FORMATS |= {"fp8-row": {"block": (1, None)}, "fp8-tensor": {"block": (None, None)}}
FUSED = ["matmul with norm", "matmul with residual", "mlp with norm with residual"]
PROJECTIONS = ["matmul"] * 7


def drawn(kind):
    return uneven(small_model(kind, num_hidden_layers=1, num_key_value_heads=1, tie_word_embeddings=True))


@functools.cache
def _original(kind):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return drawn(kind)


def converted(kind="qwen3", format="int8", dtype=None):
    return fg.convert(copy.deepcopy(_original(kind)).to(DEVICE, dtype), **FORMATS[format])


@pytest.fixture
def calls_of(monkeypatch):
    """Gives the dense operations that a function calls, with their ends."""
    calls = []

    def spy(name, operation, values, *arguments):
        ends = values[4:] if name == "matmul" else values[1:3]
        calls.append(name + " with norm" * (ends[0] is not None) + " with residual" * (ends[1] is not None))
        return operation(values, *arguments)

    def calls_of(function, *arguments):
        calls.clear()
        with monkeypatch.context() as patch:
            for name, module in ("matmul", matmul), ("mlp", mlp):
                patch.setattr(module, "operation", functools.partial(spy, name, module.operation))
            function(*arguments)
        return calls.copy()

    return calls_of


def assert_as_apart(model, share=0.02):
    found, expected = logits(model), logits_apart(model)
    assert found.dtype == expected.dtype
    assert_similar(found, expected, share)


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_is_three_operations(format, calls_of):
    model = converted(format=format)
    assert calls_of(logits, model) == (["matmul"] * 3 + FUSED[1:] if format == "fp8-tensor" else FUSED)
    assert calls_of(logits_apart, model) == PROJECTIONS
    assert_as_apart(model, 0.06 if format.startswith("fp8") else 0.02)


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3_moe", "gpt_oss"])
def test_the_main_families_are_fused(kind, calls_of):
    model = converted(kind)
    assert calls_of(logits, model) == FUSED[: 2 if hasattr(model.model.layers[0].mlp, "experts") else 3]
    assert_as_apart(model)


def test_gemmas_norm_stays_apart(calls_of):
    model = converted("gemma")
    assert calls_of(logits, model) == ["matmul", "matmul", "mlp"]
    assert_as_apart(model)


def test_loaded_models_are_fused_and_save_whole(tmp_path, calls_of):
    model = converted(format="nvfp4")
    state = {key: x for key, x in model.state_dict().items() if ".layers." in key}
    safetensors.save_file(state, tmp_path / "state")  # it refuses tensors that share memory
    torch.save(state["model.layers.0.self_attn.k_proj.weight_packed"], file := io.BytesIO())
    assert file.tell() < 1.2 * 128 * 256 / 2
    model.save_pretrained(tmp_path / "saved")
    options = {"quantization_config": fg.QuantizationConfig(), "device_map": DEVICE}
    by_transformers = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", **options)
    for loaded in fg.load(tmp_path / "saved", device=DEVICE), by_transformers:
        assert calls_of(logits, loaded) == FUSED
        assert same_bits(logits(loaded), logits(model))


def test_names_and_states_are_as_before():
    model, plain = converted(), _original("qwen3")
    names = [[(name, type(x).__name__) for name, x in y.named_modules()] for y in (model, plain)]
    assert names[0] == names[1]
    assert isinstance(model.model.layers[0], type(plain.model.layers[0]))
    assert {key for key in model.state_dict() if not key.endswith("_scale")} == plain.state_dict().keys()


def test_the_weights_are_held_once_and_go_with_the_model():
    model = converted()
    attention = model.model.layers[0].self_attn
    q, k, v = (getattr(attention, name + "_proj").state_dict()["weight"] for name in "qkv")
    assert (k.data_ptr(), v.data_ptr()) == (q.data_ptr() + q.nbytes, k.data_ptr() + k.nbytes)
    v.zero_()
    assert_as_apart(model)
    whole = weakref.ref(attention.q_proj._joint)
    gc.disable()
    try:
        del model, attention
        assert whole() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("register", ["register_forward_hook", "register_forward_pre_hook"])
def test_a_hook_anywhere_sees_and_changes_what_it_would(register, calls_of):
    model, seen = converted(), []

    def hook(module, inputs, *result):
        x = (result or [inputs])[0]
        x = x if isinstance(x, tuple) else (x,)
        seen.extend(x[:1])
        changed = *(1 - y for y in x[:1]), *x[1:]
        return changed if not result or isinstance(result[0], tuple) else changed[0]

    for module in model.model.layers[0].modules():
        with getattr(module, register)(hook):
            assert_as_apart(model)
        assert len(seen) == 2 or (module is model.model.layers[0].self_attn and "pre" in register)
        if seen:
            assert_similar(*seen, 0.02)
        seen.clear()
    assert calls_of(logits, model) == FUSED


def test_hidden_states_and_scores_are_recorded_without_parting_the_steps(calls_of):
    model, tokens = converted(), torch.arange(9, device=DEVICE)[None]
    model.set_attn_implementation("eager")
    run = torch.no_grad()(lambda: model(tokens, output_hidden_states=True, output_attentions=True))
    found = run()
    with apart():
        expected = run()
    for key in "hidden_states", "attentions":
        assert_similar(torch.stack(found[key]), torch.stack(expected[key]), 0.02)
    assert calls_of(run) == FUSED


def _negated(forward):
    return lambda *arguments, **keywords: -forward(*arguments, **keywords)


def _other_data(layer):
    layer.weight_scale.data = layer.weight_scale * 3


CHANGES = {
    "a float layer": lambda x, _: setattr(x.self_attn, "v_proj", nn.Linear(256, 128, device=DEVICE, dtype=BF16)),
    "swapped layers": lambda x, _: x.mlp._modules.update(gate_proj=x.mlp.up_proj, up_proj=x.mlp.gate_proj),
    "another format": lambda x, _: setattr(x.mlp, "up_proj", converted(format="int4").model.layers[0].mlp.down_proj),
    "a new instance": lambda x, _: setattr(x, "mlp", type(x.mlp)(x.mlp.config).to(DEVICE, BF16).eval()),
    "another norm": lambda x, _: setattr(x, "input_layernorm", nn.LayerNorm(256, device=DEVICE, dtype=BF16)),
    "another activation": lambda x, _: setattr(x.mlp, "act_fn", nn.Tanh()),
    "a parametrization": lambda x, _: register_parametrization(x.input_layernorm, "weight", nn.Softsign()),
    "another eps": lambda x, _: setattr(x.input_layernorm, "variance_epsilon", 0.01),
    "a head's eps": lambda x, _: setattr(x.self_attn.q_norm, "variance_epsilon", 10.0),
    "a bias": lambda x, _: setattr(x.self_attn.v_proj, "bias", nn.Parameter(x.input_layernorm.weight[:128])),
    "an instance's forward": lambda x, _: setattr(x.mlp, "forward", _negated(x.mlp.forward)),
    "a norm's class": lambda x, patch: patch(kind := type(x.input_layernorm), "forward", _negated(kind.forward)),
    "a branch's class": lambda x, patch: patch(kind := type(x.mlp).__base__, "forward", _negated(kind.forward)),
    "a layer's class": lambda x, patch: patch(fg.nn.Linear, "forward", _negated(fg.nn.Linear.forward)),
    "a buffer": lambda x, _: setattr(x.self_attn.v_proj, "weight_scale", x.self_attn.v_proj.weight_scale * 3),
    "a buffer's data": lambda x, _: _other_data(x.self_attn.v_proj),
    "values": lambda x, _: x.mlp.up_proj.weight.data.neg_(),
    "a training branch": lambda x, _: (x.mlp.train(), x.mlp.up_proj.weight_scale.mul_(3)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_the_model_counts(change, monkeypatch):
    model = converted()
    before = logits(model)
    CHANGES[change](model.model.layers[0], monkeypatch.setattr)
    assert (logits(model) - before).norm() > 0.06 * before.norm()
    assert_as_apart(model)


@pytest.mark.parametrize(("format", "assign"), [("nvfp4", False), ("nvfp4", True), ("int4", True)])
def test_a_state_is_loaded_into_the_joint_weights(format, assign, calls_of):
    model, floats = converted(format=format), drawn("qwen3")
    model.load_state_dict(floats.to(DEVICE).state_dict(), assign=assign)  # NVFP4's global scales then differ
    assert_as_apart(model)
    model.load_state_dict(fg.convert(floats, format=format).state_dict(), assign=assign)
    assert same_bits(logits(model), logits(floats))
    assert calls_of(logits, model) == FUSED


def test_copies_and_moved_models_stay_fused(tmp_path, calls_of):
    model = converted(format="nvfp4")
    expected, revived = logits(model), copy.deepcopy(model).to("meta").to_empty(device=DEVICE)
    revived.load_state_dict(model.state_dict())
    revived.model.rotary_emb = model.model.rotary_emb
    torch.save(model, tmp_path / "pickle")
    unpickled = torch.load(tmp_path / "pickle", weights_only=False)
    copies = copy.deepcopy(model), unpickled, copy.deepcopy(model).cpu().to(DEVICE), revived
    model.model.layers[0].mlp.up_proj.weight_packed.zero_()
    for other in copies:
        assert calls_of(logits, other) == FUSED
        assert same_bits(logits(other), expected)
    assert calls_of(logits, model.to(FP16)) == FUSED
    assert_as_apart(model)


def test_a_move_to_the_same_device_in_inference_mode_changes_nothing(calls_of):
    model = converted(format="nvfp4")
    expected = logits(model)
    with torch.inference_mode():  # as sentence-transformers does on each call
        model.to(DEVICE)
    assert not any(x.is_inference() for x in model.buffers())
    assert calls_of(logits, model) == FUSED
    assert same_bits(logits(model), expected)


@pytest.mark.parametrize("is_first", [False, True])
def test_an_adapter_parts_only_its_own_steps(is_first, calls_of):
    peft = pytest.importorskip("peft")
    base = copy.deepcopy(_original("qwen3")).to(DEVICE) if is_first else converted()
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "o_proj"], init_lora_weights=False)
    model = fg.convert(peft.get_peft_model(base, config), format="int8").eval()
    assert calls_of(logits, model) == PROJECTIONS[:4] + FUSED[2:]
    assert_as_apart(model)
    expected = logits(model)
    model = model.merge_and_unload()
    assert calls_of(logits, model) == FUSED
    assert_similar(logits(model), expected, 0.04)


def test_training_and_gradients_run_the_products_apart(calls_of):
    """On a GPU, torch's kernel for the norms sums in another order than the model's own code."""
    model, tokens = converted(), torch.arange(24, device=DEVICE).view(2, 12) * 7
    expected, found = logits_apart(model), model(tokens).logits
    assert same_bits(found, expected) or DEVICE.type != "cpu"
    assert_similar(found, expected)
    found.sum().backward()
    assert model.model.layers[0].input_layernorm.weight.grad.any()
    assert same_bits(logits(model.train()), found)
    assert calls_of(logits, model) == calls_of(logits_apart, model)


@pytest.mark.parametrize("format", ["fp8", "int8"])
@pytest.mark.parametrize(("dtype", "cast"), [(FP32, None), (FP32, BF16), (BF16, FP16)])
def test_types_are_those_of_the_steps_apart(format, dtype, cast):
    model = converted(format=format, dtype=dtype)
    with torch.autocast(DEVICE.type, cast or BF16, bool(cast)):
        assert_as_apart(model, 0.06 if format == "fp8" else 0.02)


@pytest.mark.parametrize("kind", ["qwen3", "gpt_oss"])
@torch.no_grad()
def test_layers_share_one_compiled_graph_that_notices_changes(kind):
    model, graphs = converted(kind, "nvfp4"), []
    layer, x = model.model.layers[0], torch.randn(2, 5, 256, device=DEVICE, dtype=BF16) / 50
    rotary = model.model.rotary_emb(x, torch.arange(5, device=DEVICE)[None])

    def run(layer):
        return layer(x, position_embeddings=rotary)

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    other = copy.deepcopy(layer)
    other.self_attn.v_proj.weight_packed.bitwise_not_()
    for each in layer, other, copy.copy(layer):
        assert_similar(compiled(each), run(each), 0.02)
    (graph,) = graphs
    assert sum(str(node.target).startswith("finegemm.") for node in graph.graph.nodes) == 3
    if kind == "qwen3":
        layer.self_attn.v_proj.weight_packed = other.self_attn.v_proj.weight_packed
        assert_similar(compiled(layer), run(other), 0.02)


@pytest.mark.parametrize("format", ["fp8", "int4"])
@torch.no_grad()
def test_a_graph_replays_a_layer_with_new_weights(format):
    model, results = converted(format=format), []
    layer, x = model.model.layers[0], torch.randn(2, 1, 256, device=DEVICE, dtype=BF16)
    rotary = model.model.rotary_emb(x, torch.ones(1, 1, device=DEVICE))
    replay = replayed(lambda: results.append(layer(x, position_embeddings=rotary)), DEVICE)
    x.neg_(), layer.self_attn.v_proj.weight.neg_()
    replay()
    assert same_bits(results[-1], layer(x, position_embeddings=rotary))


class Gated(nn.Module):
    """With sides that are no multiple of a block."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.Linear(128, 72), nn.Linear(128, 72, False), nn.Linear(72, 128)
        self.act = nn.SiLU()

    def forward(self, x):
        return self.c(self.b(x) * self.act(self.a(x)))


class ReadsItsInput(Gated):
    def forward(self, x):
        y = self.a(x) * self.b(x)
        return self.c(y * x[..., :72])


class ChangesItsInput(Gated):
    def forward(self, x):
        y = self.a(x)
        x = x.flip(-1)
        return self.c(y * self.b(x))


class ScalesItsResult(Gated):
    def forward(self, x):
        y = self.c(self.a(x) * self.b(x))
        y = y * 3
        return y


class ReturnsEarly(Gated):
    def forward(self, x):
        y = self.a(x) * self.b(x)
        if len(y):
            return self.c(y) * 3
        return self.c(y)


class FlattensAResult(Gated):
    def forward(self, x):
        y = self.a(x).view(-1) * self.b(x).view(-1)
        return self.c(y.view(-1, 72))


class Decorated(Gated):
    @(lambda forward: functools.wraps(forward)(lambda self, x: forward(self, x * 3)))
    def forward(self, x):
        return self.c(self.b(x) * self.act(self.a(x)))


class Block(nn.Module):
    def __init__(self, branch):
        super().__init__()
        self.norm, self.branch = nn.RMSNorm(128, 1e-6), branch()

    def forward(self, x):
        residual = x
        x = self.norm(x)
        x = self.branch(x)
        x = residual + x
        return x


class AddsTheNormed(Block):
    def forward(self, x):
        x = self.norm(x)
        residual = x
        x = self.branch(x)
        x = residual + x
        return x


@pytest.mark.parametrize("format", ["fp8", "fp8-row"])
@pytest.mark.parametrize(
    ("block", "branch", "expected"),
    [
        (Block, Gated, FUSED[2:]),
        (Block, FlattensAResult, FUSED[:2]),
        (AddsTheNormed, Gated, ["mlp"]),
        *((Block, branch, ["matmul"] * 2) for branch in (ScalesItsResult, ReturnsEarly)),
        *((Block, branch, ["matmul"] * 3) for branch in (ReadsItsInput, ChangesItsInput, Decorated)),
    ],
)
@torch.no_grad()
def test_only_what_the_data_flow_allows_is_fused(format, block, branch, expected, calls_of):
    model = fg.convert(uneven(block(branch)).to(DEVICE, BF16).eval(), **FORMATS[format])
    x = torch.randn(5, 128, device=DEVICE, dtype=BF16) / 32  # so that the residual hides nothing
    assert calls_of(model, x) == expected
    with apart():
        in_steps = model(x)
    assert_similar(model(x), in_steps, 0.07)
