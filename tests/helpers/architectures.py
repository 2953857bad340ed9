"""Every causal and image-text architecture of transformers, made small by rules on the names in its config."""

import copy
import re

import torch
from models import transformers
from transformers.models.auto import modeling_auto

ARCHITECTURES = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    }
)
MOST_PARAMETERS = 60_000_000
_SIZES = {
    r".*vocab(_size.*)?": 256,
    r"(num|n)_(hidden_|encoder_|decoder_)?layers?|(en|de)coder_layers|depth": 2,
    r"(.*_)?(hidden_size|d_model|embed_dim|hidden_dim|embedding_size|embedding_dim)|n_embd|dim|emb_dim|lru_width": 256,
    r"word_embed_proj_dim|.*intermediate_(size|dim).*|.*ffn_(dim|hidden_size)|d_ff|dff|n_inner|d_inner|mlp_dim": 128,
    r"(.*_)?(attention_heads|key_value_heads|kv_heads|n_heads|num_heads)|n_head": 2,
    r".*_lora_rank|mamba_d_ssm": 128,
    r"codebook_dim|adapter_in(_dim|put_size)": 256,
    r"base_channels|num_embeddings": 32,
    # Every token takes every expert, so that no rounding can change a route.
    r"(moe_)?(num|n)_(local_|routed_)?experts|.*experts_per_tok(en)?|moe_k|moe_top_?k|top_k_experts": 4,
    r"n_groups?|topk_group|first_k_dense_replace|num_dense_layers|(num_)?expert_groups?|n_shared_experts": 1,
    r"indexer_kv_heads|index_num_heads": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
_UNSET = {"head_dim": 128, "num_key_value_heads": 2, "sliding_window": 64, "vocabulary_map": {"<image>": 255}}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_ssm": 512, "mamba_chunk_size": 8}
# What the rules miss, for a config of that type or one inside another.
_OWN = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"], "num_hidden_layers": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "num_hidden_layers": 4},
    "falcon_h1": _MAMBA,
    "florence_vision": {"depths": [1] * 4, "embed_dim": [32, 64, 128, 256], "num_heads": [2] * 4},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/2"},
    "granitemoehybrid": _MAMBA | {"layer_types": ["mamba", "attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "xlnet": {"d_head": 128},
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(settings, with_layers):
    found = {}
    layers = next((settings[key] for key in ("num_hidden_layers", "num_layers", "depth") if key in settings), None)
    count = min(layers, with_layers) if type(layers) is int else 2
    for key, value in settings.items():
        size = next((size for pattern, size in reversed(_SIZES.items()) if re.fullmatch(pattern, key)), None)
        if key == "per_layer_config" and value:
            value = {index: _shrunk(x, 2) for index, x in value.items() if int(index) < count}
        elif isinstance(value, dict):
            value = (
                _shrunk(value, with_layers if key == "text_config" else 2)
                if re.search("config$|^(en|de)coder$", key)
                else value
            )
        elif size is not None and (
            (type(value) is int and value) or (value is None and re.search("experts|moe_inter", key))
        ):
            value = count if "layer" in key and size == 2 else size
        elif value is None and (key != "sliding_window" or "sliding_attention" in (settings.get("layer_types") or ())):
            value = _UNSET.get(key)
        elif isinstance(value, list | tuple) and len(value) == layers and layers > count:
            value = value[:count]
        elif key in ("vision_feature_layer", "index_layers") and isinstance(value, list | tuple):
            value = [0, 1] if "vision" in key else [x for x in value if x < count]
        elif re.search("token_(id|index)$", key) and type(value) is int and value > 255:
            value = 200 + sum(key.encode()) % 56
        found[key] = value
    return found | _OWN.get(settings.get("model_type"), {})


@torch.no_grad()
def run(model):
    torch.manual_seed(0)  # diffusion models draw noise
    tokens = torch.arange(3, 15, device=model.device)[None]
    given = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(input_ids=tokens, use_cache=False, **given).logits


def small_architecture(name):
    """In FP32 with random weights, or None if these rules make none; and whether it runs on text alone."""
    model = None
    for layers in 2, 4, 6:  # hybrids need a layer of each kind
        try:
            model_class = getattr(transformers, name)
            config = model_class.config_class.from_dict(_shrunk(model_class.config_class().to_dict(), layers))
            with torch.device("meta"):
                if model_class._from_config(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
                    break
            model = model_class._from_config(config, dtype=torch.float32).eval()
            if run(model).isfinite().all():
                return model, True
        except Exception:  # they raise all kinds
            continue
    return model, False
