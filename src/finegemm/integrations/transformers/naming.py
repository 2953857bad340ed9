"""The names and forms that a model's tensors have in its published checkpoints, by transformers' own conversions."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from finegemm.integrations.transformers.routing import PROBE_COLUMNS, stand_in
from finegemm.nn.experts import Experts
from finegemm.nn.fused import FUSED, PROJECTIONS, joined


def count_of(experts: Experts) -> int:
    """Under expert parallelism, `num_experts` counts only this rank's."""
    return experts._shape("down_proj")[0]


def _converters(transforms: Iterable[Any]) -> list[Any]:
    return [x for x in transforms if isinstance(x, WeightConverter)]


def transforms_of(model: Any) -> list[Any]:
    """Those that it was loaded with, as for transformers; but the usual ones if it came with its experts in stacks."""
    usual = [x for x in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(x, PrefixChange)]
    own = getattr(model, "_weight_conversions", None)
    has_experts = any(isinstance(module, Experts) for module in model.modules())
    return usual if own is None or (has_experts and _converters(usual) and not _converters(own)) else own


class Naming:
    def __init__(self, model: Any, transforms: list[Any]) -> None:
        self.model, self.transforms = model, transforms

    def published(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """It must hold all tensors that one conversion joins."""
        model = stand_in(self.model, state.__getitem__, _weight_conversions=self.transforms)
        return revert_weight_conversion(model, state)

    def sorted(self, keys: Iterable[str]) -> tuple[dict[str, str], list[list[str]]]:
        """The published names of the keys that are only renamed; and the others, by their conversions."""
        reverse = [x.reverse_transform() for x in reversed(self.transforms)]
        renamings = [x for x in reverse if isinstance(x, WeightRenaming)]
        names, groups = {}, {}  # type: ignore[var-annotated]
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, _converters(reverse), reverse=True)
            if pattern is None:
                names[key] = name
            else:
                groups.setdefault(name, []).append(key)
        return names, list(groups.values())

    def of_modules(self, names: list[str]) -> dict[str, str]:
        """The published names of those that are only renamed, and as a whole, so that their scales follow."""
        keys = self.sorted(f"{name}.{last}" for name in names for last in ("weight", "other"))[0]
        found = {name: keys.get(f"{name}.weight", "").removesuffix(".weight") for name in names}
        return {name: x for name, x in found.items() if keys.get(f"{name}.other") == f"{x}.other"}

    def without_converters_of_weights(self) -> "Naming":
        """Under compressed-tensors, transformers takes whatever these would read for quantised."""
        spared = [x for x in _converters(self.transforms) if all(".weight" in y[-8:] for y in x.source_patterns)]
        return Naming(self.model, [x for x in self.transforms if x not in spared])

    def single_experts(self, name: str, experts: Experts) -> dict[str, str] | None:
        """The published name of each key of `experts.weights()`, if each matrix has one."""
        shape = len(PROJECTIONS), count_of(experts), PROBE_COLUMNS, PROBE_COLUMNS
        probes = torch.arange(torch.Size(shape).numel(), device="cpu").view(shape)
        stacks = joined(probes[0], probes[1], experts.interleaved), probes[2]
        state = {f"{name}.{key}": x.mT if experts.transposed else x for key, x in zip(FUSED, stacks, strict=True)}
        try:
            found = self.published(state)
        except Exception:  # a conversion that needs other tensors or sizes raises all kinds
            return None
        names = {}
        for key, x in found.items():
            part, i = divmod(int(x.min()) // PROBE_COLUMNS**2, count_of(experts))
            if not key.endswith(".weight") or not torch.equal(x, probes[part, i]):
                return None
            names[f"{i}.{PROJECTIONS[part]}.weight"] = key
        return None if experts.has_bias else names
