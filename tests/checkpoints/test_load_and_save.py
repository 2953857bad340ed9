"""`load` and `save`."""

import json
import os

import pytest
import torch
from models import (
    COMPRESSED_SECTION,
    CONFIGS,
    FP8_SECTION,
    assert_similar,
    edit_json,
    logits,
    publish,
    safetensors,
    small_model,
    transformers,
    write_shards,
)
from support import BF16, FP8, FP32, output_of, same_bits, start_python

import finegemm as fg
from finegemm.checkpoints import models, save

WEIGHT = "model.layers.0.self_attn.o_proj.weight"
SCALES = f"{WEIGHT}_scale_inv"
pytestmark = pytest.mark.filterwarnings("ignore:finegemm. (transformers misreads|the format has)")


@pytest.mark.parametrize("kind", CONFIGS)
def test_an_ordinary_checkpoint_loads_as_its_model_converts(device, tmp_path, kind):
    small_model(kind).save_pretrained(tmp_path, max_shard_size="1MB")
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device)
    assert same_bits(logits(fg.load(tmp_path, device=device, training=True).eval()), logits(fg.convert(plain, True)))
    assert same_bits(logits(fg.load(tmp_path, device=device)), logits(fg.convert(plain)))


@pytest.mark.parametrize(("kind", "form"), [("gpt2", "headless"), ("bloom", "headless"), ("qwen3_moe", "fused")])
def test_other_forms_of_ordinary_checkpoints(tmp_path, kind, form):
    model = small_model(kind, FP32)
    model.save_pretrained(tmp_path)
    write_shards(tmp_path, (model.base_model if form == "headless" else model).state_dict(), 2)
    assert same_bits(logits(fg.load(tmp_path, device="cpu")), logits(fg.convert(model)))
    assert fg.load(tmp_path, device="cpu", dtype=BF16).dtype == BF16


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        ("deepseek_v3", {"shards": 3}),
        ("deepseek_v3", {"section": FP8_SECTION | {"scale_fmt": "ue8m0"}}),
        ("deepseek_v3", {"section": FP8_SECTION | {"scale_fmt": "ue8m0"}, "scale_type": torch.float8_e8m0fnu}),
        ("qwen3", {"scale_type": BF16}),
        ("qwen3_moe", {"section": FP8_SECTION | {"ignored_layers": ["lm_head"]}, "spared": "layers.1.", "shards": 2}),
        ("mixtral", {}),
        ("llama", {"section": COMPRESSED_SECTION, "scale_type": BF16}),
        ("qwen3_moe", {"section": COMPRESSED_SECTION}),
    ],
)
def test_published_fp8_keeps_its_bits(device, tmp_path, kind, variant):
    plain = small_model(kind)
    tensors, model = publish(plain, tmp_path, **variant), fg.load(tmp_path, device=device)
    state = models.weights_of(model)
    for name, tensor in tensors.items():
        data, scales, *_ = state[models.from_published(name).removesuffix("_inv").removesuffix("_scale")]
        assert (
            same_bits(scales.cpu(), tensor.float())
            if "_scale" in name
            else same_bits(data.cpu().to(tensor.dtype), tensor)
        )
        assert (data.dtype == FP8) == (tensor.dtype == FP8 or "_scale" in name)
    powers = {module.power_of_two for module in model.modules() if isinstance(module, fg.nn.Linear | fg.nn.Experts)}
    assert powers == {"scale_fmt" in variant.get("section", {})}
    assert_similar(logits(model), logits(plain))
    assert_similar(logits(fg.load(tmp_path, device=device, training=True, skip="o_proj")), logits(plain))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_a_windows_editor(tmp_path, encoding):
    publish(small_model("qwen3"), tmp_path, shards=2)
    expected = logits(fg.load(tmp_path))
    for path in tmp_path.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=2), encoding, newline="\r\n")
    assert same_bits(logits(fg.load(tmp_path)), expected)


def test_no_code_of_the_checkpoint_runs(tmp_path):
    publish(small_model("deepseek_v3"), tmp_path)
    (tmp_path / "code.py").write_text("raise SystemExit")
    named = {
        "auto_map": {"AutoConfig": "code.C", "AutoModelForCausalLM": "code.M"},
        "attn_implementation": "some/kernel",
    }
    edit_json(tmp_path / "config.json", model_type="kimi_k2", _attn_implementation_internal="some/kernel", **named)
    assert fg.load(tmp_path).config._attn_implementation == "sdpa"


def changed(folder, tensors, **changes):
    write_shards(folder, {name: x for name, x in (tensors | changes).items() if x is not None}, 2)


def section(folder, base=FP8_SECTION, **changes):
    edit_json(folder / "config.json", quantization_config=base | changes)


def moved_out(path, elsewhere):
    path.symlink_to(path.rename(elsewhere))


SHARD, INDEX = "model-00002-of-00002.safetensors", "model.safetensors.index.json"
DEEP = '{"a":' * 100_000 + "1" + "}" * 100_000
IN_FILE = rf"of-00002.safetensors: {WEIGHT}"
FAULTS = {
    "missing shard": (lambda f, t: (f / SHARD).unlink(), rf"{SHARD} is missing, and with it \S+"),
    "cut shard": (lambda f, t: os.truncate(f / SHARD, 9000), rf"{SHARD} is cut short: \S+ ends at byte"),
    "cut header": (lambda f, t: os.truncate(f / SHARD, 20), rf"{SHARD} is cut short within.*the index has \S+"),
    "missing tensor": (lambda f, t: changed(f, t, **{"model.norm.weight": None}), "has model.norm.weight"),
    "missing scales": (lambda f, t: changed(f, t, **{SCALES: None}), f"{IN_FILE} is FP8, but its scales are missing"),
    "scales by row": (
        lambda f, t: changed(f, t, **{SCALES: torch.ones(256, 1)}),
        rf"{IN_FILE} has .*\(256, 1\).*{SCALES}",
    ),
    "integer scales": (lambda f, t: changed(f, t, **{SCALES: t[SCALES].int()}), f"{IN_FILE} has torch.int32 scales"),
    "NaN scales": (lambda f, t: changed(f, t, **{SCALES: t[SCALES] * torch.nan}), f"{SCALES} has values that are"),
    "FP4": (lambda f, t: changed(f, t, **{WEIGHT: t[WEIGHT].view(torch.int8)}), f"{IN_FILE} is torch.int8"),
    "scaled floats": (
        lambda f, t: changed(f, t, **{WEIGHT: t[WEIGHT].float()}),
        f"{IN_FILE} is torch.float32, but has",
    ),
    "misshapen": (lambda f, t: changed(f, t, **{WEIGHT: t[WEIGHT][1:]}), rf"{IN_FILE} has shape \(255, 256\)"),
    "static": (lambda f, t: changed(f, t, **{WEIGHT[:-6] + "input_scale": torch.ones(1)}), "input_scale belongs to"),
    "undeclared": (lambda f, t: edit_json(f / "config.json", quantization_config=None), "_scale_inv belongs to"),
    "tied apart": (lambda f, t: edit_json(f / "config.json", tie_word_embeddings=True), "differs from the tensor"),
    "gptq": (lambda f, t: section(f, quant_method="gptq"), "config.json: quantization_config.quant_method is 'gptq'"),
    "by tensor": (lambda f, t: section(f, weight_block_size=None), "weight_block_size is None"),
    "FP4 experts": (lambda f, t: section(f, expert_dtype="fp4"), "expert_dtype is 'fp4'"),
    "by channel": (
        lambda f, t: section(f, COMPRESSED_SECTION, config_groups={"a": {"weights": {"strategy": "channel"}}}),
        "a.weights.strategy is 'channel'",
    ),
    "own code": (lambda f, t: edit_json(f / "config.json", architectures=["M"], model_type="m"), "code is never run"),
    "unknown value": (lambda f, t: edit_json(f / "config.json", hidden_act="SILU"), "the value 'SILU' is unknown"),
    "architectures": (lambda f, t: edit_json(f / "config.json", architectures=5), "config.json: architectures is 5"),
    "deep config": (lambda f, t: (f / "config.json").write_text(DEEP), "config.json holds no valid JSON"),
    "deep index": (lambda f, t: (f / INDEX).write_text(DEEP), f"{INDEX} holds no valid JSON"),
    "deep header": (
        lambda f, t: (f / SHARD).write_bytes(len(DEEP).to_bytes(8, "little") + DEEP.encode()),
        f"{SHARD} holds no valid JSON",
    ),
    "generation": (
        lambda f, t: edit_json(f / "generation_config.json", max_new_tokens="many"),
        "generation_config.json: ",
    ),
    "no JSON": (lambda f, t: (f / "config.json").write_text("{"), "config.json holds no valid JSON"),
    "pickled": (lambda f, t: (f / INDEX).rename(f / "pytorch_model.bin"), "pickled weights are not read"),
    "path outside": (lambda f, t: edit_json(f / INDEX, weight_map={WEIGHT: f"../{SHARD}"}), "not in its folder"),
    "link outside": (lambda f, t: moved_out(f / SHARD, f.parent / SHARD), "a link to a file outside"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_checkpoint_is_refused_by_name(tmp_path, fault):
    (damage, message), folder = FAULTS[fault], tmp_path / "model"
    damage(folder, publish(small_model("qwen3", num_hidden_layers=1), folder, shards=2))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        fg.load(folder)


@pytest.mark.parametrize("value", [5, "text", [5], [[]], {"a": 5}, -1.5], ids=str)
def test_any_value_in_any_place_of_the_config_loads_or_is_named(tmp_path, value):
    publish(small_model("qwen3", num_hidden_layers=1, hidden_size=128), tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    sections = [config["quantization_config"] | {key: value} for key in config["quantization_config"]]
    for changes in [{key: value} for key in config] + [{"quantization_config": x} for x in sections]:
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        try:
            assert isinstance(fg.load(tmp_path, device="cpu"), transformers.PreTrainedModel)
        except ValueError as error:
            assert str(tmp_path) in str(error), changes  # noqa: PT017


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("kind", CONFIGS)
def test_what_is_saved_loads_again(device, tmp_path, monkeypatch, kind, training):
    monkeypatch.setattr(save, "SHARD_BYTES", 1 << 20)
    model = fg.convert(small_model(kind, FP32).to(device), training, skip="lm_head")
    fg.save(model, tmp_path / "new" / "model")
    found, expected = (
        logits(fg.load(tmp_path / "new" / "model", device=device)),
        logits(fg.convert(model, skip="lm_head")),
    )
    assert_similar(found, expected, 0.05 if kind == "gpt2" else 0)


@pytest.mark.parametrize("kind", [kind for kind in CONFIGS if kind != "deepseek_v3"])
def test_transformers_loads_what_is_saved(tmp_path, kind):
    pytest.importorskip("accelerate"), pytest.importorskip("transformers", "5.27")
    model = fg.convert(small_model(kind, FP32))
    fg.save(model, tmp_path)
    widening = {} if kind == "gpt2" else {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    theirs, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, output_loading_info=True, use_kernels=False, **widening
    )
    assert not any(report.values())
    ours = fg.load(tmp_path, device="cpu", skip=lambda name, module: True).state_dict()
    torch.testing.assert_close(theirs.state_dict(), ours, rtol=0, atol=0)


def test_save_has_the_published_names_and_warns_of_ragged_layers(tmp_path):
    for kind in "mixtral", "deepseek_v3":
        tensors = publish(small_model(kind), tmp_path)
        with pytest.warns(UserWarning, match="no multiple of 128") if kind == "deepseek_v3" else torch.no_grad():
            fg.save(fg.load(tmp_path), tmp_path / "again")
        again = safetensors.load_file(tmp_path / "again" / "model.safetensors")
        assert again.keys() == tensors.keys()
        assert all(same_bits(again[name].to(x.dtype), x) for name, x in tensors.items())


@pytest.mark.slow
@pytest.mark.skipif(not os.path.exists("/proc/self/clear_refs"), reason="needs Linux")
def test_loading_peaks_at_the_fp8_model_and_one_shard(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16}
    small_model("qwen3", **sizes).save_pretrained(tmp_path / "large", max_shard_size="60MB")
    small_model("qwen3").save_pretrained(tmp_path / "small")
    code = """
        import os, pathlib, re, finegemm as fg

        os.chdir(os.environ["FOLDER"])

        def memory(name):
            return 1024 * int(re.search(name + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

        fg.load("small", device="cpu")
        pathlib.Path("/proc/self/clear_refs").write_text("5")
        before, model = memory("VmRSS"), fg.load("large", device="cpu")
        print(memory("VmHWM") - before, sum(x.nbytes for x in (*model.parameters(), *model.buffers())))
    """
    peak, size = map(int, output_of(start_python(code, FOLDER=tmp_path)).split())
    assert size < 0.51 * sum(file.stat().st_size for file in (tmp_path / "large").glob("*.safetensors"))
    assert peak < size + 60e6
