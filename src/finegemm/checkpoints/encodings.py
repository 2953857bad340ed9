"""The standard forms in which quantised matrices are written, and their quantization_config.

A checkpoint has one of them. Each takes only those layers that transformers reads in it.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from finegemm.base.formats import E8M0, WHOLE, Format
from finegemm.nn.state import SCALE_SUFFIX, entries_of
from finegemm.nn.weight import Weight


class Outline(NamedTuple):
    """A quantised layer."""

    format: Format
    shapes: Sequence[tuple[int, ...]]  # of its matrices or stacks
    # How transformers reads it. "cut": a linear layer that is published as a part of a tensor, or as several.
    # "unrolled": Llama 4's experts, which it turns into linear layers under compressed-tensors.
    kind: Literal["linear", "cut", "experts", "unrolled", "gpt-oss"]
    names: Sequence[str]  # of the module, in the model and in the checkpoint
    has_order: bool = False  # GPTQ's desc_act


class Encoding:
    """This one has floats alone."""

    def takes(self, layer: Outline) -> bool:
        return False

    def entries(self, key: str, weight: Weight) -> dict[str, Tensor]:
        raise NotImplementedError

    def section(self, layers: Sequence[Outline], floats: Sequence[str]) -> dict[str, Any] | None:
        """`floats` names the other linear layers and experts."""
        return None

    def misread(self, layers: Sequence[Outline]) -> str | None:
        """What it takes though transformers fails on it, because no other form has it either."""
        return None


class Fp8(Encoding):
    """DeepSeek's, in one kind of block. V4's has experts in MXFP4, and another name for the scales."""

    def __init__(self, format: Format, is_v4: bool) -> None:
        self.format, self.is_v4 = format, is_v4

    def takes(self, layer: Outline) -> bool:
        if layer.format.name == "mxfp4":
            return self.is_v4 and layer.kind == "experts"
        # transformers works the block out from the shapes of the weights and the scales.
        is_whole = not any(
            x % side and x > side
            for shape in layer.shapes
            for x, side in zip(shape[-2:], self.format.block, strict=True)
        )
        return layer.format.as_read == self.format and layer.kind in ("linear", "experts") and is_whole

    def entries(self, key: str, weight: Weight) -> dict[str, Tensor]:
        data, scales, name = weight.data, weight.quantized.scales, weight.format.name
        data, scales = (data.view(torch.int8), scales.view(E8M0)) if name == "mxfp4" else (data, scales)
        return {key: data, key.removesuffix("weight") + "scale" if self.is_v4 else key + SCALE_SUFFIX: scales}

    def section(self, layers: Sequence[Outline], floats: Sequence[str]) -> dict[str, Any]:
        found: dict[str, Any] = {
            "quant_method": self.format.name,
            "activation_scheme": "dynamic",
            "modules_to_not_convert": floats,
        }
        found |= {"fmt": "e4m3", "weight_block_size": list(self.format.block)}
        found |= {"scale_fmt": "ue8m0"} if all(layer.format.power_of_two for layer in layers) else {}
        return found | ({"expert_dtype": "fp4"} if any(layer.format.name == "mxfp4" for layer in layers) else {})


class GptOss(Encoding):
    """Its keys are those of the fused stacks."""

    def takes(self, layer: Outline) -> bool:
        return layer.kind == "gpt-oss" and layer.format.name == "mxfp4"

    def entries(self, key: str, weight: Weight) -> dict[str, Tensor]:
        return {f"{key}_blocks": weight.data.unflatten(-1, (-1, 16)), f"{key}_scales": weight.quantized.scales}

    def section(self, layers: Sequence[Outline], floats: Sequence[str]) -> dict[str, Any]:
        return {"quant_method": "mxfp4", "modules_to_not_convert": floats}


class Gptq(Encoding):
    """For INT4 whose groups are no runs of columns."""

    def __init__(self, format: Format) -> None:
        self.format = format

    def takes(self, layer: Outline) -> bool:
        is_whole = not any(shape[-2] % 8 for shape in layer.shapes)
        return layer.format == self.format and layer.kind in ("linear", "experts") and is_whole

    def entries(self, key: str, weight: Weight) -> dict[str, Tensor]:
        scales = weight.quantized.scales
        weight, groups = weight.with_room(scales.dtype, True, True).g_idx()
        found, start = entries_of(weight), key.removesuffix("weight")
        zeros = found["_zero_point"] - (0 if self.format.zero_points else 0x11111111)  # version 1 holds z - 1
        parts = {"qweight": found["_packed"].mT, "qzeros": zeros.mT, "scales": scales.mT, "g_idx": groups}
        return {start + name: x for name, x in parts.items()}

    def section(self, layers: Sequence[Outline], floats: Sequence[str]) -> dict[str, Any]:
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq_v2" if self.format.zero_points else "gptq",  # version 1 has no z of 0
            "bits": 4,
            "group_size": self.format.block[1],
            "sym": not self.format.zero_points,
            "desc_act": True,
            "lm_head": any("lm_head" in layer.names for layer in layers),
            "dynamic": {f"-:{re.escape(name)}$": {} for name in floats},
        }


class CompressedTensors(Encoding):
    _PACKINGS = {"fp8": "float", "mxfp8": "mxfp8", "mxfp4": "mxfp4-pack", "nvfp4": "nvfp4-pack"}  # noqa: RUF012

    def takes(self, layer: Outline) -> bool:
        if layer.has_order:  # it has dropped g_idx
            return False
        if layer.kind == "experts":  # transformers cannot spread the scales of their FP8 blocks
            return layer.format.element != "e4m3" or layer.format.is_rowwise_fp8
        return layer.kind != "gpt-oss"

    def misread(self, layers: Sequence[Outline]) -> str | None:
        formats = {layer.format for layer in layers if layer.kind == "experts"}
        if len(formats) > 1:
            return "experts in several formats"
        return next(
            (
                f"experts in {x.name}{' with zero points' * x.zero_points}"
                for x in formats
                if x.global_scale or x.zero_points
            ),
            None,
        )

    def entries(self, key: str, weight: Weight) -> dict[str, Tensor]:
        found = {suffix.removesuffix("_inv"): x for suffix, x in entries_of(weight).items()}
        if found["_scale"].dtype == E8M0:
            found["_scale"] = found["_scale"].float()
        if weight.format.name == "int8":  # for weights alone, it packs these too
            codes, spare = found.pop("").view(torch.uint8) ^ 128, -weight.shape[1] % 4
            codes = pad(codes, (0, spare)) if spare else codes
            found |= {
                "_packed": codes.contiguous().view(torch.int32),
                "_shape": torch.tensor(weight.shape, device="cpu"),
            }
        return {key + suffix: x for suffix, x in found.items()}

    def _group(self, format: Format, targets: Iterable[str], is_ragged: bool) -> dict[str, Any]:
        (rows, columns), is_float = format.block, format.name in self._PACKINGS
        weights: dict[str, Any] = {"num_bits": format.bits, "type": "float" if is_float else "int", "dynamic": False}
        weights["symmetric"] = not format.zero_points
        if columns == WHOLE:
            weights["strategy"] = "tensor" if rows == WHOLE else "channel"
        elif rows == 1:
            weights |= {"strategy": "tensor_group" if format.global_scale else "group", "group_size": columns}
        else:
            weights |= {"strategy": "block", "block_structure": [rows, columns]}
        if format.name in ("mxfp8", "mxfp4", "nvfp4"):
            weights["scale_dtype"] = "torch.float8_e4m3fn" if format.global_scale else "torch.uint8"
        inputs = None
        if format.is_rowwise_fp8 or (format.is_block_fp8 and not is_ragged):  # it has no partial groups of inputs
            inputs = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": True}
            inputs |= {"strategy": "group", "group_size": 128} if format.is_block_fp8 else {"strategy": "token"}
        packing = f"{self._PACKINGS.get(format.name, 'pack')}-quantized"
        return {"format": packing, "targets": list(targets), "weights": weights, "input_activations": inputs}

    def section(self, layers: Sequence[Outline], floats: Sequence[str]) -> dict[str, Any]:
        targets: dict[Format, list[str]] = {}
        for format, _, kind, names, _ in layers:
            patterns = names if kind in ("linear", "cut") else [rf"re:{re.escape(name)}\.\d+\.\w+$" for name in names]
            targets.setdefault(format.as_read, []).extend(patterns)
        ragged = {layer.format.as_read for layer in layers if layer.shapes[0][-1] % 128}
        groups = [
            self._group(x, names if len(targets) > 1 else ["Linear"], x in ragged) for x, names in targets.items()
        ]
        packings = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": packings.pop() if len(packings) == 1 else "mixed-precision",
            "config_groups": {f"group_{i}": group for i, group in enumerate(groups)},
            "ignore": floats,
        }


def best(layers: Mapping[str, Outline], allows_fp8: bool, is_v4: bool) -> Encoding:
    """The one that takes the most weights."""
    formats = dict.fromkeys(x.format.as_read for x in layers.values() if allows_fp8 and x.format.element == "e4m3")
    squares = [Fp8(x, is_v4) for x in formats if x.block[0] == x.block[1] != WHOLE]
    rows = [Fp8(x, is_v4) for x in formats if x.block == (1, 32)]
    ordered = [Gptq(x) for x in dict.fromkeys(x.format for x in layers.values() if x.has_order)]

    def weights_taken(encoding: Encoding) -> int:
        return sum(torch.Size(shape).numel() for x in layers.values() if encoding.takes(x) for shape in x.shapes)

    return max([Encoding(), *squares, CompressedTensors(), *rows, GptOss(), *ordered], key=weights_taken)
