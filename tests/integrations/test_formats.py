"""Every published form of checkpoint loads at its own size, with the values that it stands for."""

import json
import re
import warnings
from functools import partial

import pytest
import torch
from loaded import assert_same_state, assert_same_values, by_transformers, formats_of, layers_of, tensors_in, values_of
from models import assert_similar, edit_json, logits, safetensors, small_model, transformers
from published import E8M0, FORMS, FP8_SECTION, GPTQ, UE8M0, fp8, integers, modelopt_nvfp4, mxfp4, publish, write
from support import FP32, same_bits

import finegemm as fg
from finegemm.nn.fused import unfused

pytestmark = pytest.mark.filterwarnings("ignore:finegemm")
ULP = 2**-21  # NVFP4's two scales multiply in either order


def assert_loads(folder, *formats, device="cpu", rtol=ULP):
    """Against transformers on the same values, which lie beside the folder."""
    model = fg.load(folder, device=device, dtype=FP32)
    plain = by_transformers(folder.with_name("floats"), dtype=FP32)
    assert set(formats_of(model).values()) == set(formats)
    assert_same_values(model, plain, rtol)
    has_fp8_inputs = any(name == "fp8" and block[1] in (128, None) for name, block in formats)
    assert_similar(logits(model), logits(plain), 0.1 if has_fp8_inputs else 0.015)
    return model


def assert_own_size(model, folder):
    """A zero point takes a byte in memory, and block FP8's scales four."""
    size = sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
    assert size < 1.02 * sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def assert_saved_whole(model, folder):
    fg.save(model, folder)
    again = fg.load(folder, device="cpu", dtype=FP32)
    assert_same_values(again, model)
    assert formats_of(again) == formats_of(model)
    return tensors_in(folder)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_with_single_experts(device, tmp_path, form):
    section, packer, *formats = FORMS[form]
    publish(small_model("mixtral", FP32, num_hidden_layers=1), tmp_path / "model", section, packer, shards=2)
    model = assert_loads(tmp_path / "model", *formats, device=device)
    assert len(layers_of(model)) == 5
    assert_own_size(model, tmp_path / "model")
    assert {layer.power_of_two for layer in layers_of(model).values()} == {
        "ue8m0" in str(section) or "mx" in form.lower()
    }
    assert_saved_whole(model, tmp_path / "saved")


@pytest.mark.parametrize("symmetric", [True, False])
def test_desc_act_is_saved_as_gptq_again(tmp_path, symmetric):
    packer = partial(integers, method="gptq" if symmetric else "gptq_v2", symmetric=symmetric, ordered=True)
    section = GPTQ | {"desc_act": True, "sym": symmetric, "checkpoint_format": packer.keywords["method"]}
    tensors = publish(small_model("qwen3", FP32), tmp_path / "model", section, packer)
    saved = assert_saved_whole(fg.load(tmp_path / "model", device="cpu"), tmp_path / "saved")
    assert saved.keys() == tensors.keys()
    assert all(same_bits(saved[name], x) for name, x in tensors.items())
    assert section.items() <= transformers.AutoConfig.from_pretrained(tmp_path / "saved").quantization_config.items()


def test_ragged_blocks_and_spared_layers(tmp_path):
    publish(small_model("deepseek_v3", FP32), tmp_path / "model", packer={"layers.0.mlp": None, "": fp8}, shards=3)
    model = assert_loads(tmp_path / "model", ("fp8", (128, 128)))
    assert fg.nn.skipped(model)["model.layers.0.mlp.up_proj"] == "the checkpoint has it unquantised"
    assert isinstance(model.model.layers[1].mlp.experts, fg.nn.Experts)


def test_gptq_of_conv1d_is_not_taken_transposed(tmp_path):
    publish(small_model("gpt2", FP32), tmp_path / "model", GPTQ, partial(integers, method="gptq"))
    assert len(layers_of(assert_loads(tmp_path / "model", ("int4", (1, 128))))) == 8


def test_modelopts_older_exports_have_their_config_in_another_file(tmp_path):
    publish(small_model("qwen3", FP32), folder := tmp_path / "model", None, modelopt_nvfp4)
    content = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4", "group_size": 16}}
    (folder / "hf_quant_config.json").write_text(json.dumps(content))
    fg.save(assert_loads(folder, ("nvfp4", (1, 16))), folder)
    assert not (folder / "hf_quant_config.json").exists()  # it would now be untrue
    assert_loads(folder, ("nvfp4", (1, 16)))


@pytest.mark.parametrize("version", ["V4", "V4.1"])
def test_deepseek_v4(tmp_path, version):
    block, fp4 = (128, 128) if version == "V4" else (32, 32), {"expert_dtype": "fp4"}
    section = UE8M0 | {"weight_block_size": block} | (fp4 if version == "V4.1" else {})
    packers = {".experts.": mxfp4, "": partial(fp8, block=block, name="scale", scale_type=E8M0)}
    tensors = publish(small_model("deepseek_v4", FP32), tmp_path / "model", section, packers)
    edit_json(tmp_path / "model" / "config.json", **fp4 if version == "V4" else {})
    with pytest.warns(UserWarning, match=r"quantised \S+o_a_proj.weight is held as floats.*GroupedLinear"):
        model = assert_loads(tmp_path / "model", ("fp8", block), ("mxfp4", (1, 32)))
    saved = assert_saved_whole(model, tmp_path / "saved")
    assert saved.keys() == {name for name in tensors if not name.endswith("wo_a.scale")}
    assert all(same_bits(saved[name], x) for name, x in tensors.items() if ".experts." in name)
    assert_same_values(by_transformers(tmp_path / "saved", dtype=FP32), model)


def _with_stacks(model, folder, section, pack):
    """`pack` takes a stack's name and its matrices [E, N, K], and gives tensors and values."""
    model.save_pretrained(folder, save_original_format=False)
    model.save_pretrained(floats := folder.with_name("floats"), save_original_format=False)
    values = {name: x.clone() for name, x in safetensors.load_file(folder / "model.safetensors").items()}
    tensors = dict(values)
    for name in [name for name, x in values.items() if name.endswith("_proj") and x.ndim == 3]:
        del tensors[name]
        found, values[name] = pack(name, values[name])
        tensors |= found
    write(folder, tensors, section), write(floats, values, None)
    return tensors


def _stacked(packer, stack):
    parts, values = zip(*map(packer, stack), strict=True)
    return {last: torch.stack([x[last] for x in parts]) for last in parts[0]}, torch.stack(values)


def test_gpt_oss(device, tmp_path):
    def pack(name, stack):
        parts, values = _stacked(mxfp4, stack.mT)
        blocks, scales = parts["weight"].view(torch.uint8).unflatten(2, (-1, 16)), parts["scale"].view(torch.uint8)
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values.mT

    tensors = _with_stacks(small_model("gpt_oss", FP32), tmp_path / "model", {"quant_method": "mxfp4"}, pack)
    model = assert_loads(tmp_path / "model", ("mxfp4", (1, 32)), device=device)
    assert_own_size(model, tmp_path / "model")
    saved = assert_saved_whole(model, tmp_path / "saved")
    assert saved.keys() == tensors.keys()
    assert all(same_bits(saved[name], x) for name, x in tensors.items())
    assert_same_values(by_transformers(tmp_path / "saved", dtype=FP32), model)


@pytest.mark.parametrize(
    ("kind", "form", "is_transposed"),
    [
        ("qwen3_moe", "fp8", False),
        ("qwen3_moe", "fp8 by tensor", False),
        ("llama4_text", "fp8", True),
        ("llama4_text", "modelopt NVFP4", True),
        ("llama4_text", "modelopt FP8 by channel", True),
        ("gpt_oss", "modelopt FP8", True),
    ],
)
def test_experts_in_stacks(tmp_path, kind, form, is_transposed):
    section, packer, format = FORMS[form]

    def pack(name, stack):
        parts, values = _stacked(packer, stack.mT if is_transposed else stack)
        parts = {last: x.mT if is_transposed and x.ndim == 3 else x for last, x in parts.items()}
        names = {"weight": "", "weight_scale_inv": "_scale_inv"}
        return {name + names.get(x, f"_{x}"): y for x, y in parts.items()}, values.mT if is_transposed else values

    _with_stacks(small_model(kind, FP32), tmp_path / "model", section, pack)
    assert len(layers_of(assert_loads(tmp_path / "model", format))) == 2


@pytest.mark.parametrize("inner", [128, 256, 384], ids=["square gate_up", "square down", "neither"])
def test_stacks_that_transformers_transposes_if_their_shapes_ask_for_it(tmp_path, inner):
    text = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 1, "moe_intermediate_size": inner}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 2}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": []})

    def pack(name, stack):
        parts, values = _stacked(fp8, stack.mT)
        return {name: parts["weight"], f"{name}_scale_inv": parts["weight_scale_inv"]}, values

    _with_stacks(transformers.Qwen3VLMoeForConditionalGeneration(config), tmp_path / "model", FP8_SECTION, pack)
    assert_loads(tmp_path / "model", ("fp8", (128, 128)))


@pytest.mark.parametrize("form", ["fp8", "fp8 by tensor", "awq", "modelopt NVFP4"])
def test_a_matrix_that_transformers_cuts_into_several_layers(tmp_path, form):
    section, packer, format = FORMS[form]
    config = transformers.NomicBertConfig(vocab_size=256, hidden_size=256, num_hidden_layers=1, num_attention_heads=2)
    publish(transformers.NomicBertForMaskedLM(config), tmp_path / "model", section, packer, pattern=r"Wqkv\.weight")
    assert len(layers_of(assert_loads(tmp_path / "model", format))) == 3


def test_experts_of_several_formats_in_one_layer_are_widened(tmp_path):
    section, *_ = FORMS["modelopt mixed"]
    packers = {"experts.1.": FORMS["modelopt FP8"][1], "": modelopt_nvfp4}
    publish(small_model("qwen3_moe", FP32), tmp_path / "model", section, packers)
    with pytest.warns(UserWarning, match="held as floats.* do not make one layer"):
        assert_loads(tmp_path / "model", ("nvfp4", (1, 16)))


@pytest.mark.parametrize("form", ["fp8 with ue8m0", "awq"])
def test_skipped_layers_and_masters_are_widened(tmp_path, form):
    publish(small_model("mixtral", FP32), tmp_path / "model", *FORMS[form][:2])
    model = fg.load(tmp_path / "model", device="cpu", training=True, skip="o_proj")
    assert_same_values(model, by_transformers(tmp_path / "floats"))
    assert [layer.trainable for layer in layers_of(model).values()] == [True] * 8
    assert model.training
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.parametrize("form", ["fp8", "modelopt NVFP4", "gptq"])
def test_from_pretrained_gives_a_quantised_checkpoint_to_our_config(tmp_path, form):
    publish(small_model("qwen3"), folder := tmp_path / "model", *FORMS[form][:2])
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, folder, use_kernels=False)
    assert_same_state(load(quantization_config=fg.QuantizationConfig()), fg.load(folder, device="cpu"))
    assert layers_of(load(quantization_config=fg.QuantizationConfig(FORMS[form][2][0])))
    with pytest.raises(ValueError, match=r"quantised already, to \w+ in blocks.* mxfp4 .* would round again"):
        load(quantization_config=fg.QuantizationConfig("mxfp4"))


@pytest.mark.parametrize(
    ("form", "others", "said"),
    [
        ("fp8", {}, None),
        ("gptq", {}, None),
        ("fp8", {"k_scale": 1.0, "v_scale": 1.0}, "asks for a quantised KV cache"),
        ("fp8 by tensor", {}, "FP8 with a stored scale for each tensor, where finegemm uses FP8 with a dynamic"),
        ("modelopt NVFP4", {}, "activations in FP4 .* where finegemm uses 16 bits"),
    ],
)
def test_it_says_once_what_differs(tmp_path, form, others, said):
    section, packer, _ = FORMS[form]
    tensors = publish(small_model("qwen3"), tmp_path / "model", section, packer)
    others = {f"model.layers.{i}.self_attn.{name}": torch.tensor(x) for name, x in others.items() for i in (0, 1)}
    write(tmp_path / "model", tensors | others, section)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _, report = fg.load(tmp_path / "model", device="cpu", output_loading_info=True)
    assert not any(report.values())
    assert len(notices := [x for x in caught if str(x.message).startswith("finegemm")]) == bool(said)
    assert not said or re.search(said, str(notices[0].message))


def _by_compressed_tensors(model, folder, presets):
    """As llm-compressor rounds plainly: with the experts as single linear layers. Returns the weights' values."""
    library = pytest.importorskip("compressed_tensors")
    from compressed import set_scales

    model.save_pretrained(folder)
    for name, module in list(model.named_modules()):
        if name.endswith(".experts"):
            is_transposed = "Llama4" in type(module).__name__
            stacks = {}
            for key, x in module.named_parameters():
                stacks |= unfused(key, x.detach(), is_transposed, False)
            singles = torch.nn.ModuleList(torch.nn.ModuleDict() for _ in range(len(x)))
            for key, stack in stacks.items():
                for single, x in zip(singles, stack, strict=True):
                    single[key] = torch.nn.Linear(*x.mT.shape, bias=False)
                    single[key].weight.data = x.contiguous()
            model.set_submodule(name, singles)
    groups = {preset: [target] for target, preset in presets.items()}
    config = library.quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*router"])
    library.quantization.apply_quantization_config(model, config)
    model.apply(set_scales)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    write(folder, model.state_dict(), None)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {key: x.float() for key, x in model.state_dict().items() if key.endswith(".weight")}


@pytest.mark.parametrize(
    ("kind", "presets", "formats"),
    [
        ("qwen3_moe", {"Linear": "FP8_BLOCK"}, [("fp8", (128, 128))]),
        ("qwen3_moe", {"Linear": "FP8_DYNAMIC"}, [("fp8", (1, None))]),
        ("qwen3_moe", {"Linear": "FP8"}, [("fp8", (None, None))]),
        ("qwen3_moe", {"Linear": "MXFP8"}, [("mxfp8", (1, 32))]),
        ("qwen3_moe", {"Linear": "MXFP4A16"}, [("mxfp4", (1, 32))]),
        ("qwen3_moe", {"Linear": "NVFP4"}, [("nvfp4", (1, 16))]),
        ("qwen3_moe", {"Linear": "W4A16"}, [("int4", (1, 128))]),
        ("qwen3_moe", {"Linear": "W4A16_ASYM"}, [("int4", (1, 128))]),
        ("qwen3_moe", {"Linear": "W4A8"}, [("int4", (1, 128))]),
        ("qwen3_moe", {"Linear": "W8A8"}, [("int8", (1, None))]),
        ("qwen3", {"re:.*attn.*proj": "W8A16", "re:.*mlp.*proj": "W4A16"}, None),
        ("llama4_text", {"Linear": "FP8_DYNAMIC"}, [("fp8", (1, None))]),
    ],
    ids=lambda x: "+".join(x.values()) if isinstance(x, dict) else None,
)
def test_checkpoints_of_the_real_compressed_tensors(tmp_path, kind, presets, formats):
    expected = _by_compressed_tensors(small_model(kind, FP32, num_hidden_layers=1), tmp_path / "model", presets)
    model = fg.load(tmp_path / "model", device="cpu")
    found, names = values_of(model), {name for name, _ in formats_of(model).values()}
    for key, x in expected.items():  # it gives NVFP4's values in BF16
        torch.testing.assert_close(found[key], x, rtol=2**-7 if "nvfp4" in names else ULP, atol=0)
    assert set(formats_of(model).values()) == set(formats) if formats else names == {"int4", "int8"}
    assert set(fg.nn.skipped(model)) <= {"lm_head", "model.layers.0.feed_forward.router"}
    assert_own_size(model, tmp_path / "model")
    assert_saved_whole(model, tmp_path / "saved")
