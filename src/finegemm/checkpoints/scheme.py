"""Reads the quantization_config of config.json.

It gives the formats that the checkpoint's matrices may have. Which matrix has which shows in its own tensors, so
targets and exclusions are not read: they name modules as one version of one library does.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from finegemm.base.formats import Format, format_of
from finegemm.nn.weight import format_for_layers


class Kind(NamedTuple):
    format: Format
    activations: str | None = None  # how the checkpoint wants them quantised, as _activations says it
    has_order: bool = False  # g_idx names each column's group


class Scheme(NamedTuple):
    method: str  # quant_method, or "gptq_v2"
    kinds: tuple[Kind, ...]
    has_kv_cache: bool = False  # a quantised one

    def differences(self, names: Iterable[str] = ()) -> list[str]:
        """What the checkpoint asks for, also by the names of its tensors, and our layers do otherwise."""
        found = [
            f"activations in {kind.activations}, where finegemm uses {own or '16 bits'}"
            for kind in self.kinds
            if kind.activations not in (None, own := activations_for(kind.format))
        ]
        has_kv_cache = self.has_kv_cache or any(name.endswith((".k_scale", ".kv_scale")) for name in names)
        return [*dict.fromkeys(found), *["a quantised KV cache, where finegemm keeps floats"] * has_kv_cache]


def _activations(number: str, span: str | int, is_dynamic: Any = True) -> str:
    scale = "a dynamic scale" if is_dynamic else "a stored scale"
    return f"{number} with {scale} for each {span}{' values' * isinstance(span, int)}"


def activations_for(format: Format) -> str | None:
    """What our layers quantise their inputs to."""
    if format.is_block_fp8 or format.is_rowwise_fp8:
        return _activations("FP8", 128 if format.is_block_fp8 else "token")
    return None


_STATIC_FP8 = _activations("FP8", "tensor", False)


class _Section:
    """A JSON object that knows its place, for the errors."""

    def __init__(self, content: Any, path: str) -> None:
        if not isinstance(content, dict):
            raise ValueError(f"{path} is {content!r}; expected an object")
        self.content, self.path = content, path

    def get(self, key: str, default: Any = None) -> Any:
        return self.content.get(key, default)

    def child(self, key: str) -> "_Section":
        return _Section(self.get(key), f"{self.path}.{key}")

    def children(self, key: str) -> Iterator["_Section"]:
        found = self.child(key) if self.get(key) else _Section({}, key)
        return map(found.child, found.content)

    def among(self, key: str, *allowed: Any) -> Any:
        """None among the allowed values stands for a key that is absent."""
        if self.get(key) not in allowed:
            expected = " or ".join(repr(value) for value in allowed if value is not None) or "none"
            raise ValueError(f"{self.path}.{key} is {self.get(key)!r}; finegemm reads only {expected}")
        return self.get(key)

    def format(self, key: str, name: str, block: Any) -> Format:
        """`key` is the one that gave the block."""
        try:
            return format_for_layers(name, block, trainable=False)
        except ValueError as error:
            raise ValueError(f"{self.path}.{key} is {self.get(key)!r}, but in finegemm {error}") from None

    def columns(self, key: str = "group_size") -> Any:
        """Under one scale; None for the whole row."""
        return None if self.get(key) == -1 else self.get(key) or 0


def _fp8(section: _Section, config: dict[str, Any]) -> Scheme:
    section.among("fmt", "e4m3", "float8_e4m3fn", None)
    is_static = section.among("activation_scheme", "dynamic", "static", None) == "static"
    power_of_two = section.among("scale_fmt", "float", "ue8m0", None) == "ue8m0"
    block = section.get("weight_block_size")
    format = section.format("weight_block_size", "fp8", (None, None) if block is None else block)
    dynamic = _activations("FP8", "token" if format.is_rowwise_fp8 else format.block[1])
    kinds = [Kind(format_of("fp8", format.public_block, power_of_two), _STATIC_FP8 if is_static else dynamic)]
    holder = section if "expert_dtype" in section.content else _Section(config, "the config")
    if holder.among("expert_dtype", "fp8", "fp4", None) == "fp4":
        kinds.append(Kind(format_of("mxfp4"), dynamic))
    return Scheme("fp8", tuple(kinds), bool(section.get("kv_cache_scheme")))


def _mx(section: _Section, config: dict[str, Any]) -> Scheme:
    method = section.get("quant_method")
    return Scheme(method, (Kind(format_of(method), _activations("FP8", 32) if method == "mxfp8" else None),))


def _compressed_format(weights: _Section) -> Format:
    is_float, bits = weights.among("type", "float", "int", None) != "int", weights.among("num_bits", 4, 8, None) or 8
    strategy = weights.among("strategy", "tensor", "channel", "group", "tensor_group", "block")
    is_symmetric = weights.among("symmetric", True, None, *[False] * (not is_float and bits == 4)) is not False
    key = {"block": "block_structure", "group": "group_size", "tensor_group": "group_size"}.get(strategy, "strategy")
    blocks = {"tensor": (None, None), "channel": (1, None), "block": weights.get(key) or ()}
    name = f"int{bits}"
    if is_float and bits == 4:
        name = "nvfp4" if strategy == "tensor_group" else "mxfp4"
    elif is_float:
        name = "mxfp8" if "uint8" in str(weights.get("scale_dtype")) else "fp8"
    format = weights.format(key, name, blocks.get(strategy, (1, weights.columns())))
    return format._replace(zero_points=not is_symmetric)


def _compressed_activations(group: _Section) -> str | None:
    if group.get("input_activations") is None:
        return None
    inputs = group.child("input_activations")
    number = f"{'INT' if inputs.get('type') == 'int' else 'FP'}{inputs.get('num_bits', 8)}"
    return _activations(number, inputs.get("group_size") or inputs.get("strategy"), inputs.get("dynamic", True))


def _check_rotation(transform: _Section) -> None:
    """Those at the weights were folded in before these were quantised."""
    places = transform.get("apply")
    for place in places if isinstance(places, list) else [places]:
        location = _Section(place, f"{transform.path}.apply").get("location")
        if location not in ("weight_input", "weight_output"):
            raise ValueError(
                f"{transform.path} is a rotation ({transform.get('type')}) of the {location} at run time, "
                "which finegemm does not apply"
            )


def _compressed_tensors(section: _Section, config: dict[str, Any]) -> Scheme:
    if section.get("transform_config"):
        for transform in section.child("transform_config").children("config_groups"):
            _check_rotation(transform)
    if section.get("sparsity_config"):
        section.child("sparsity_config").among("format", "dense")
    kinds = []
    for group in section.children("config_groups"):
        if group.get("weights") is not None:
            weights = group.child("weights")
            has_order = weights.get("actorder") in (True, "group", "dynamic")
            kinds.append(Kind(_compressed_format(weights), _compressed_activations(group), has_order))
    return Scheme("compressed-tensors", tuple(kinds), bool(section.get("kv_cache_scheme")))


_MODELOPT = {
    "FP8": ("fp8", (None, None), _STATIC_FP8),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", (1, None), _activations("FP8", "token")),
    "MXFP8": ("mxfp8", None, _activations("FP8", 32)),
    "NVFP4": ("nvfp4", None, _activations("FP4", 16)),
    "W4A16_NVFP4": ("nvfp4", None, None),
}


def _modelopt(section: _Section, config: dict[str, Any]) -> Scheme:
    if "quantization" in section.content:  # hf_quant_config.json
        section = section.child("quantization")
    is_mixed = section.among("quant_algo", *_MODELOPT, "MIXED_PRECISION") == "MIXED_PRECISION"
    layers = section.children("quantized_layers") if is_mixed else [section]
    found = (_MODELOPT[layer.among("quant_algo", *_MODELOPT)] for layer in layers)
    kinds = {Kind(format_for_layers(name, block, False), inputs): None for name, block, inputs in found}
    return Scheme("modelopt", tuple(kinds), bool(section.get("kv_cache_quant_algo") or section.get("kv_cache_scheme")))


def _gptq(section: _Section, config: dict[str, Any]) -> Scheme:
    bits = section.among("bits", 4, 8)
    key = "checkpoint_format" if "checkpoint_format" in section.content else "format"
    method = section.among(key, "gptq", "gptq_v2", None) or "gptq"
    section.among("is_marlin_format", False, None), section.among("rotation", None)
    is_symmetric = section.among("sym", True, None, *[False] * (bits == 4)) is not False
    format = section.format("group_size", f"int{bits}", (1, section.columns()))._replace(zero_points=not is_symmetric)
    return Scheme(method, (Kind(format, has_order=bool(section.get("desc_act")) and section.columns() is not None),))


def _awq(section: _Section, config: dict[str, Any]) -> Scheme:
    section.among("bits", 4), section.among("version", "gemm", "GEMM", None), section.among("format", "gemm", None)
    format = section.format("group_size", "int4", (1, section.columns()))
    return Scheme("awq", (Kind(format._replace(zero_points=section.get("zero_point") is not False)),))


_METHODS = {
    "fp8": _fp8,
    "mxfp8": _mx,
    "mxfp4": _mx,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}


def scheme_of(section: Any, config: dict[str, Any]) -> Scheme:
    """A scheme that our layers cannot honour raises a ValueError with the key and its value.

    Args:
        section: the quantization_config, or the content of ModelOpt's hf_quant_config.json.
        config: all of config.json.
    """
    found = _Section(section, "quantization_config")
    if "quant_method" not in section and section.keys() & {"quant_algo", "quantization"}:
        return _modelopt(found, config)
    return _METHODS[found.among("quant_method", *_METHODS)](found, config)
