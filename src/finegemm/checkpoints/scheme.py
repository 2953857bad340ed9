"""The quantization_config of config.json."""

from typing import Any, NamedTuple

from finegemm.base.formats import SQUARE_BLOCK
from finegemm.nn.state import SCALE_SUFFIX


class Scheme(NamedTuple):
    scale_suffix: str  # after a weight's key
    power_of_two: bool = False


def _expect(section: Any, path: str, **allowed: tuple[Any, ...]) -> None:
    """None among the allowed values stands for a key that is absent."""
    if not isinstance(section, dict):
        raise ValueError(f"{path} is {section!r}; expected an object")
    for key, values in allowed.items():
        if section.get(key) not in values:
            expected = " or ".join(repr(value) for value in values if value is not None) or "none"
            raise ValueError(f"{path}.{key} is {section.get(key)!r}; finegemm reads only {expected}")


def scheme_of(config: dict[str, Any]) -> Scheme | None:
    """None for an ordinary checkpoint. Anything but FP8 weights in blocks, with dynamic activations, is refused."""
    path, block = "quantization_config", list(SQUARE_BLOCK)
    if (section := config.get(path)) is None:
        return None
    _expect(section, path, quant_method=("fp8", "compressed-tensors"))
    if section["quant_method"] == "fp8":
        _expect(section, path, weight_block_size=(block,), fmt=("e4m3", None), activation_scheme=("dynamic", None))
        _expect(section, path, scale_fmt=("float", "ue8m0", None), expert_dtype=("fp8", None))
        _expect(config, "the config", expert_dtype=("fp8", None))
        return Scheme(SCALE_SUFFIX, section.get("scale_fmt") == "ue8m0")

    _expect(section, path, format=("float-quantized",), transform_config=({}, None), sparsity_config=({}, None))
    _expect(section, path, kv_cache_scheme=(None,))
    _expect(groups := section.get("config_groups"), f"{path}.config_groups")
    for name, group in groups.items():
        _expect(group, place := f"{path}.config_groups.{name}", output_activations=(None,))
        fp8 = {"type": ("float", None), "num_bits": (8, None), "symmetric": (True, None)}
        _expect(group.get("weights"), f"{place}.weights", strategy=("block",), block_structure=(block,), **fp8)
        inputs = {"strategy": ("group",), "group_size": (128,), "dynamic": (True, None)}
        _expect(group.get("input_activations"), f"{place}.input_activations", **inputs, **fp8)
    return Scheme("_scale")
