"""Small transformers models, and checkpoints of them as they are published."""

import json
import re

import pytest
import torch
from support import BF16

from finegemm import reference

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

_COMMON = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
_GATED = {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 128}
# Every token takes every expert, so that no rounding can change a route.
CONFIGS = {
    "gpt2": {"bos_token_id": 0, "eos_token_id": 0},
    "bloom": {},
    "llama": _GATED | {"tie_word_embeddings": True},
    "qwen3": _GATED,
    "qwen3_moe": _GATED | {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 128},
    "mixtral": _GATED | {"num_local_experts": 3, "num_experts_per_tok": 3},
    "deepseek_v3": {
        **{
            "intermediate_size": 256,
            "moe_intermediate_size": 200,
            "num_key_value_heads": 2,
            "first_k_dense_replace": 1,
        },
        **{"n_routed_experts": 4, "num_experts_per_tok": 4, "n_group": 1, "topk_group": 1, "q_lora_rank": 128},
    },
}
# Their experts have biases or clamps. The limits are low enough to matter.
OTHER_EXPERTS = {
    "gpt_oss": _GATED
    | {"intermediate_size": 128, "num_local_experts": 3, "num_experts_per_tok": 3, "swiglu_limit": 0.3},
    "deepseek_v4": {
        **{"moe_intermediate_size": 128, "n_routed_experts": 3, "num_experts_per_tok": 3, "swiglu_limit": 0.3},
        **{"head_dim": 128, "q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 128, "index_n_heads": 2, "hc_mult": 2},
    },
}
FP8_SECTION = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_FLOAT8 = {"type": "float", "num_bits": 8, "symmetric": True}
COMPRESSED_SECTION = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "weights": _FLOAT8 | {"strategy": "block", "block_structure": [128, 128]},
            "input_activations": _FLOAT8 | {"strategy": "group", "group_size": 128, "dynamic": True},
        }
    },
}


def small_model(kind, dtype=BF16, **changes):
    config = transformers.AutoConfig.for_model(kind, **_COMMON | (CONFIGS | OTHER_EXPERTS)[kind] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("_proj_bias"):  # they start as zeros
            torch.nn.init.normal_(parameter, std=0.1)
    return model


@torch.no_grad()
def logits(model):
    return model(torch.arange(24, device=model.device).view(2, 12) * 7).logits


def assert_similar(found, expected, share=0.12):
    assert (found.float() - expected.to(found.device)).norm() <= share * expected.float().norm()


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def write_shards(folder, tensors, count):
    """Dealt out in turn, so a weight and its scales lie in different files."""
    for old in folder.glob("model*"):
        old.unlink()
    files = (
        [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)] if count > 1 else ["model.safetensors"]
    )
    places = {name: files[i % count] for i, name in enumerate(sorted(tensors))}
    for file in files:
        safetensors.save_file(
            {name: x for name, x in tensors.items() if places[name] == file}, folder / file, {"format": "pt"}
        )
    if count > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def publish(model, folder, section=FP8_SECTION, scale_type=torch.float32, shards=1, spared="lm_head"):
    """Writes the model in block FP8 by the reference, without finegemm's own writer. Returns the tensors."""
    model.save_pretrained(folder)
    tensors = {name: x.clone() for name, x in safetensors.load_file(folder / "model.safetensors").items()}
    for name in [
        name for name in tensors if re.search(r"(proj(_with_mqa)?|w\d)\.weight$", name) and spared not in name
    ]:
        rounded = reference.quantize(tensors[name], (128, 128), section.get("scale_fmt") == "ue8m0")
        suffix = "_scale_inv" if section["quant_method"] == "fp8" else "_scale"
        tensors[name], tensors[name + suffix] = rounded.data.contiguous(), rounded.scales.to(scale_type).contiguous()
    write_shards(folder, tensors, shards)
    edit_json(folder / "config.json", quantization_config=section)
    return tensors
