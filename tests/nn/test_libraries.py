"""Converted and loaded models in peft, Trainer, sentence-transformers, accelerate and torch.distributed.checkpoint."""

import copy
import functools
import runpy
import sys
import warnings
import weakref
from itertools import cycle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from models import apart, assert_similar, logits, logits_apart, small_model, transformers
from support import BF16, EXAMPLES, FP8, FP32, replayed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from vocabulary import with_tokenizer

import finegemm as fg

accelerate, peft = pytest.importorskip("accelerate"), pytest.importorskip("peft")

FORMATS = {name: {"format": name} for name in ("fp8", "mxfp8", "mxfp4", "nvfp4", "int4", "int8")}
FORMATS["fp8-tensor"] = {"block": (None, None)}
EVERY_FORMAT = pytest.mark.parametrize("format", FORMATS)
# Loading gives the same layers as converting, so the formats take turns.
CONVERTED_OR_LOADED = pytest.mark.parametrize(("format", "is_loaded"), list(zip(FORMATS, cycle((True, False)))))
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
TOKENS = torch.arange(24).view(2, 12) * 7


@functools.cache
def _original(kind, dtype):
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        return small_model(kind, dtype, num_hidden_layers=1, tie_word_embeddings=False)


def original(kind="qwen3", dtype=BF16):
    return copy.deepcopy(_original(kind, dtype)).to(DEVICE)


def quantised(format, folder=None):
    """Converted; or with a folder, saved there and loaded."""
    model = fg.convert(original(), **FORMATS[format])
    if folder is None:
        return model
    model.save_pretrained(folder)
    return fg.load(folder, device=DEVICE)


def layers_of(model):
    return {name: x for name, x in model.named_modules() if isinstance(x, fg.nn.Linear | fg.nn.Experts)}


@torch.no_grad()
def in_floats(model, kind="qwen3", dtype=BF16):
    """transformers' own model, with the values that the dense layers of this one hold."""
    plain = original(kind, dtype)
    for name, layer in layers_of(model).items():
        plain.get_submodule(name).weight.copy_(layer.weight)
    return plain


def tolerance(format):
    return 0.08 if format.startswith("fp8") else 0.02  # with activations in FP8, or in BF16


def lora(targets="all-linear", **options):
    """Its adapters change the model from the start."""
    torch.manual_seed(2)
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 1, "target_modules": targets, "init_lora_weights": False} | options)


def gradients(model):
    model(TOKENS.to(DEVICE), labels=TOKENS.to(DEVICE)).loss.backward()
    return {name: x.grad for name, x in model.named_parameters() if x.requires_grad}


@CONVERTED_OR_LOADED
def test_lora_learns_as_on_the_float_model_and_its_adapter_loads(format, is_loaded, tmp_path):
    base = quantised(format, tmp_path if is_loaded else None)
    plain, before = peft.get_peft_model(in_floats(base), lora()), logits(base)
    model = peft.get_peft_model(copy.deepcopy(base), lora())
    assert_similar(logits(model), logits(plain), tolerance(format))
    assert (logits(model) - before).norm() > 0.2 * before.norm()
    found, expected = gradients(model.train()), gradients(plain)
    assert found.keys() == expected.keys()
    assert len(found) == 14
    for name, gradient in found.items():
        assert gradient.dtype == FP32
        assert_similar(gradient, expected[name], 3 * tolerance(format))
    model.eval().save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter")), logits(model))
    base.load_adapter(str(tmp_path / "adapter"))
    assert_similar(logits(base), logits(model), tolerance(format))


@pytest.mark.parametrize(
    ("format", "kind", "options", "safe"),
    [
        *((format, "qwen3", {}, False) for format in FORMATS),
        ("nvfp4", "qwen3", {}, True),
        ("int8", "qwen3", {"use_dora": True}, False),
        ("fp8", "gpt2", {"fan_in_fan_out": True}, False),
        ("int4", "gpt2", {"fan_in_fan_out": True}, True),
    ],
)
def test_merging_quantises_the_merged_floats_with_a_warning(format, kind, options, safe):
    base = fg.convert(original(kind), **FORMATS[format])
    plain, model = (peft.get_peft_model(x, lora(**options)) for x in (in_floats(base, kind), base))
    with pytest.warns(UserWarning, match="as by merging an adapter"):
        merged = model.merge_and_unload(safe_merge=safe)
    plain = plain.merge_and_unload(safe_merge=safe)
    for name, layer in list(layers_of(merged).items())[:-1]:  # the head has no adapter
        assert torch.equal(layer.weight, fg.convert(plain.get_submodule(name), **FORMATS[format]).weight)


def test_merging_into_a_trainable_conv1d_keeps_its_orientation():
    models = [peft.get_peft_model(x, lora()) for x in (original("gpt2"), fg.convert(original("gpt2"), True))]
    torch.testing.assert_close(*(model.merge_and_unload().state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["qwen3", "gpt2"])
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_convert_leaves_adapters_alone(format, kind):
    options = {"modules_to_save": ["lm_head"], "fan_in_fan_out": kind == "gpt2"}
    first = fg.convert(peft.get_peft_model(original(kind), lora(**options)), **FORMATS[format])
    second = peft.get_peft_model(fg.convert(original(kind), **FORMATS[format], skip="lm_head"), lora(**options))
    assert layers_of(first).keys() == layers_of(second).keys()
    assert all(name.endswith(".base_layer") for name in layers_of(first))
    assert torch.equal(logits(first.eval()), logits(second.eval()))
    assert gradients(first).keys() == gradients(second).keys()


def test_adapters_on_experts_need_float_experts():
    def adapted(model):
        return peft.get_peft_model(model, lora(["q_proj"], target_parameters=["experts.down_proj"]))

    expected = logits(adapted(original("qwen3_moe")))
    with pytest.warns(UserWarning, match="an adapter adds to its parameters"):
        late = fg.convert(adapted(original("qwen3_moe")))
    for model in late, *(adapted(fg.convert(original("qwen3_moe"), *how)) for how in ([True], [False, "experts"])):
        assert_similar(logits(model), expected)
    with pytest.warns(UserWarning, match=r"targets parameters such as .*experts.down_proj, but those are quantised"):
        adapted(fg.convert(original("qwen3_moe"))).eval()


def test_a_frozen_layer_that_peft_is_to_train_gets_a_warning():
    model = peft.get_peft_model(fg.convert(original()), lora(modules_to_save=["lm_head"]))
    with pytest.warns(UserWarning, match="peft is to train lm_head, but it is frozen"):
        model.train()


def train(model, folder, steps, resume=False):
    """The loss of each step."""
    options = {"max_steps": steps, "logging_steps": 1, "save_steps": 2, "learning_rate": 3e-3, "report_to": []}
    options |= {"lr_scheduler_type": "constant", "disable_tqdm": True, "dataloader_pin_memory": False}
    data = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(model, transformers.TrainingArguments(folder, **options), train_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize(("format", "is_loaded"), [("fp8", False), ("int4", True)])
def test_trainer_trains_and_resumes_lora(format, is_loaded, tmp_path):
    def adapted():
        model = peft.prepare_model_for_kbit_training(quantised(format, tmp_path / "base" if is_loaded else None))
        model.gradient_checkpointing_enable()
        return peft.get_peft_model(model, lora(init_lora_weights=True, lora_alpha=16))

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "finegemm: .*(frozen|adapter)")
        losses = train(adapted(), tmp_path / "run", 3)
    assert losses[2] < losses[0] - 0.5
    (tmp_path / "run" / "checkpoint-3").rename(tmp_path / "later")
    assert train(adapted(), tmp_path / "run", 3, resume=True) == pytest.approx(losses, rel=1e-3)


@pytest.mark.parametrize("training", [False, True])
def test_trainer_trains_saves_and_resumes_the_model_itself(training, tmp_path):
    model = fg.convert(original("qwen3_moe", FP32), training)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        losses = train(model, tmp_path / "run", 3)
    assert sum("layers are frozen" in str(x.message) for x in caught) == (not training)
    assert losses[2] < losses[0] - training
    saved = fg.load(tmp_path / "run" / "checkpoint-3", device=DEVICE, training=training)
    assert torch.equal(logits(saved.eval()), logits(model.eval()))
    (tmp_path / "run" / "checkpoint-3").rename(tmp_path / "later")
    resumed = fg.convert(original("qwen3_moe", FP32), training)
    assert train(resumed, tmp_path / "run", 3, resume=True) == pytest.approx(losses, rel=1e-3)


def test_the_lora_example_learns(tmp_path, monkeypatch):
    with_tokenizer(original(), tmp_path)
    (tmp_path / "text").write_text("w1 w2 w3 w4 " * 30)
    arguments = tmp_path, tmp_path / "text", tmp_path / "adapter", "--steps", 4, "--length", 8, "--batch", 1
    monkeypatch.setattr(sys, "argv", ["lora.py", *map(str, arguments)])
    found = runpy.run_path(str(EXAMPLES / "lora.py"))
    assert found["after"] < found["before"] - 0.5
    assert {layer.format for layer in layers_of(found["model"]).values()} == {"nvfp4"}
    assert (tmp_path / "adapter" / "adapter_model.safetensors").exists()


@EVERY_FORMAT
def test_sentence_transformers_saves_a_model_that_it_reads_back(format, tmp_path):
    library = pytest.importorskip("sentence_transformers")
    sizes = {"vocab_size": 8, "hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}
    transformers.BertModel(transformers.BertConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)).to(
        BF16
    ).save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    model = fg.convert(library.SentenceTransformer(str(tmp_path)), **FORMATS[format])
    assert len(layers_of(model)) == 7
    model.save(str(tmp_path / "saved"), create_model_card=False)
    if format == "fp8":  # on a GPU it would fetch a kernel from the hub
        plainly = transformers.FineGrainedFP8Config(dequantize=True)
    else:  # it calls `forward` itself, which skips the hook by which compressed-tensors would decompress the model
        pytest.importorskip("compressed_tensors")
        plainly = transformers.CompressedTensorsConfig(run_compressed=False)
    ours, theirs = (
        library.SentenceTransformer(str(tmp_path / "saved"), model_kwargs={"quantization_config": config})
        for config in (fg.QuantizationConfig(), plainly)
    )
    expected, *found = (x.encode(["a b c", "c a"], convert_to_tensor=True) for x in (model, ours, theirs))
    assert torch.equal(found[0], expected)
    assert_similar(found[1], expected, tolerance(format))


@CONVERTED_OR_LOADED
def test_resizing_the_embeddings_keeps_the_values_of_the_head(format, is_loaded, tmp_path):
    model = quantised(format, tmp_path if is_loaded else None)
    values, before = model.lm_head.weight.clone(), logits(model)
    model.resize_token_embeddings(260, mean_resizing=format == "fp8")
    assert torch.equal(model.lm_head.weight[:256], values)
    assert logits(model).shape[-1] == 260
    assert_similar(logits(model)[..., :256], before, tolerance(format))


def places_of(model, on_disk):
    names = "lm_head", *(f"model.{name}" for name, _ in model.model.named_children())
    return dict.fromkeys(names, 0 if DEVICE.type == "cuda" else "cpu") | {on_disk: "disk"}


def offloaded(model, how, folder):
    if how == "cpu":
        return accelerate.cpu_offload(model, DEVICE)
    if how == "disk":
        return accelerate.disk_offload(model, folder, DEVICE, offload_buffers=True)
    places = places_of(model, "lm_head" if how == "head" else "model.layers")
    return accelerate.dispatch_model(model, places, offload_dir=folder)


def in_memory(model):
    return [name for name, x in model.named_parameters() if ".layers." in name and not x.is_meta]


@torch.no_grad()
def offloaded_logits(model):
    return model(TOKENS.to(DEVICE)).logits


@pytest.mark.parametrize(
    ("format", "how", "kind"),
    [
        *((format, "layers", "qwen3_moe") for format in FORMATS),
        *((format, "disk", "gpt2") for format in ("fp8", "int8", "int4")),
        *((format, "cpu", "gpt_oss") for format in ("fp8", "mxfp4")),
    ],
)
def test_offloading_changes_no_bit(format, how, kind, tmp_path):
    model = fg.convert(original(kind), **FORMATS[format])
    fused, expected, state = logits(model), logits_apart(model), copy.deepcopy(model.state_dict())
    offloaded(model, how, tmp_path)
    for _ in range(2):
        assert torch.equal(offloaded_logits(model), expected)
        assert all(x.is_meta for layer in list(layers_of(model).values())[:-1] for x in layer.parameters())
        assert not any(x.numel() > 8 for layer in list(layers_of(model).values())[:-1] for x in layer.buffers())
    accelerate.hooks.remove_hook_from_module(model, recurse=True)
    assert not any(layer.is_open for layer in layers_of(model).values())
    assert {key: x.dtype for key, x in model.state_dict().items()} == {key: x.dtype for key, x in state.items()}
    assert torch.equal(logits(model), fused)


@pytest.mark.parametrize("format", ["fp8", "int8", "nvfp4"])
def test_accelerate_moves_a_model_to_the_gpu_and_a_graph_replays_it(hopper, format, tmp_path):
    with fg.settings(backend="auto"):
        model = fg.convert(original("qwen3_moe").cpu(), **FORMATS[format])
    with apart():
        expected = logits(copy.deepcopy(model).to(hopper))
        assert torch.equal(offloaded_logits(offloaded(model, "head", tmp_path)), expected)
    assert_similar(offloaded_logits(model), expected, tolerance(format))
    layer, x, results = model.model.layers[0].self_attn.q_proj, torch.randn(4, 256, device=hopper).to(BF16), []
    assert not layer.is_open
    run = replayed(lambda: results.append(layer(x)), hopper)
    x.neg_()
    run()
    assert torch.equal(results[-1], layer(x))


def test_accelerate_moves_codes_where_it_sees_values():
    """The meta device stands in for a GPU."""
    model = torch.nn.Sequential(fg.nn.Linear(128, 8, trainable=False))
    for name, _ in model.named_buffers():
        accelerate.utils.set_module_tensor_to_device(model, name, "meta")
    assert (model.state_dict()["0.weight"].dtype, model[0].weight.device.type) == (FP8, "meta")


def test_offloaded_floats_do_not_pass_for_codes():
    model = fg.convert(original())
    accelerate.cpu_offload(model, DEVICE, state_dict=model.state_dict() | original().state_dict())
    with pytest.raises(ValueError, match="as from a float checkpoint"):
        offloaded_logits(model)


@pytest.mark.parametrize(
    ("format", "training", "how"),
    [
        ("fp8", False, "cpu"),
        ("int4", False, "layers"),
        ("nvfp4", False, "layers"),
        ("mxfp8", False, "head"),
        ("fp8", True, "layers"),
    ],
)
def test_convert_takes_layers_with_accelerates_hooks(format, training, how, tmp_path):
    expected = fg.convert(original("qwen3_moe"), training, **FORMATS[format])
    model = offloaded(original("qwen3_moe"), how, tmp_path)
    old = weakref.ref(model.lm_head)
    fg.convert(model, training, **FORMATS[format])
    assert old() is None
    assert layers_of(model).keys() == layers_of(expected).keys()
    with apart():
        assert torch.equal(offloaded_logits(model), logits(expected))
    assert_similar(offloaded_logits(model), logits(expected), tolerance(format))
    assert bool(in_memory(model)) == (how == "head")


@pytest.mark.parametrize("format", ["nvfp4", "int4"])
def test_a_model_that_was_loaded_to_the_disk_takes_an_adapter(format, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # peft copies the checkpoint to a relative path
    original().save_pretrained("base")
    whole = peft.get_peft_model(quantised(format), lora())
    whole.save_pretrained("adapter")
    places = places_of(original(), "model.layers")
    base = fg.load("base", format=format, device_map=places, offload_folder="disk")
    places = {f"base_model.model.{name}": place for name, place in places.items()}
    model = peft.PeftModel.from_pretrained(base, "adapter", device_map=places, offload_folder="disk")
    assert torch.equal(offloaded_logits(model), logits_apart(whole))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_adapters_merge_on_an_offloaded_model(format):
    whole = peft.get_peft_model(fg.convert(original(), **FORMATS[format]), lora())
    model = peft.get_peft_model(fg.convert(original(), **FORMATS[format]), lora())
    accelerate.cpu_offload(model, DEVICE)
    assert torch.equal(offloaded_logits(model), logits_apart(whole))
    with pytest.warns(UserWarning, match="as by merging"):
        model, whole = model.merge_and_unload(), whole.merge_and_unload()
    assert torch.equal(offloaded_logits(model), logits_apart(whole))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(("format", "training"), [*((format, False) for format in FORMATS), ("fp8", True)])
def test_a_distributed_checkpoint_restores_every_bit(format, training, tmp_path):
    model, other = (fg.convert(original("qwen3_moe"), training, **FORMATS[format]) for _ in range(2))
    dcp.save(get_model_state_dict(model), checkpoint_id=tmp_path)
    for full in False, True:
        for layer in layers_of(other).values():
            layer.reset_parameters()
        dcp.load(state := get_model_state_dict(other), checkpoint_id=tmp_path)
        set_model_state_dict(other, state, options=StateDictOptions(full_state_dict=full))
        assert torch.equal(logits(other), logits(model))
