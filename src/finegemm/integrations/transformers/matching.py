"""What a checkpoint holds for each of a model's tensors. Whatever does not fit is refused before anything is read."""

import re
from typing import Any

import torch

from finegemm.checkpoints.packings import NEEDLESS, Stored
from finegemm.integrations.transformers.assembly import Matrix
from finegemm.integrations.transformers.routing import Group, groups_of, traced
from finegemm.nn.fused import FUSED, layout_of, unfused
from finegemm.nn.obstacles import is_candidate, is_experts
from finegemm.ops.checks import FLOATS

# In the last part of a tensor's name.
_OF_A_QUANTISATION = re.compile("scale|zero|g_idx|transform|rotation")
_OF_A_MATRIX = re.compile("weight_(packed|scale)|qweight|qzeros|_proj_scale")


def _matrix_keys(name: str, module: Any) -> list[str]:
    return [f"{name}.{key}" for key in (FUSED if is_experts(module) else ("weight",))]


class Matching:
    """For a float model on the meta device.

    Args:
        stored: the checkpoint's tensors.
        transforms: transformers' renamings and conversions for the model.
    """

    def __init__(self, model: Any, stored: dict[str, Stored], transforms: list[Any]) -> None:
        self.state = model.state_dict(keep_vars=True)
        self.candidates = {name: x for name, x in model.named_modules(remove_duplicate=False) if is_candidate(x)}
        groups, self.unused = groups_of(stored, model, self.state, transforms)
        self._check_unused(stored)
        self.results: dict[Group, list[str]] = {}  # the keys that each group serves
        self.misfits: dict[str, Stored] = {}  # plain floats of another shape, which transformers may be told to ignore
        self._stacks: dict[str, dict[str, list[Matrix]]] = {}  # by the model's key, and then by our layer's
        matrix_keys = {key for name, module in self.candidates.items() for key in _matrix_keys(name, module)}
        for group in groups.values():
            self.results[group] = self._trace(group, model, matrix_keys) or self._keys_of(group, model)
        self.group_of = {key: group for group, keys in self.results.items() for key in keys}

    def _trace(self, group: Group, model: Any, matrix_keys: set[str]) -> list[str]:
        """Notes the pieces of the group's matrices. Returns its keys, unless it has none or cannot be traced."""
        if group.target not in matrix_keys and not group.is_quantized:
            return []
        _check_types(group)
        if not (found := traced(group, model)):
            return []
        trace, rows = found
        for key in matrix_keys & rows.keys():
            name, _, last = key.rpartition(".")
            interleaved = layout_of(self.candidates[name])[1]
            parts = {last: rows[key][None]} if last == "weight" else unfused(last, rows[key], False, interleaved)
            self._stacks[key] = {part: [trace.pieces(x) for x in stack] for part, stack in parts.items()}
        return list(rows)

    def _check_unused(self, stored: dict[str, Stored]) -> None:
        """transformers would ignore a scale beside a matrix, and leave random a matrix that has only its scale."""
        unused = {source.name for source in self.unused}
        for source in self.unused:
            module, _, last = source.name.rpartition(".")
            if NEEDLESS.search(source.name) or not (_OF_A_QUANTISATION.search(last) or _OF_A_MATRIX.search(last)):
                continue
            beside = stored.get(f"{module}.weight")
            if beside and beside.name not in unused and len(beside.shape) > 1:
                raise ValueError(
                    f"{source} belongs to a quantisation that config.json does not name, or that is unsupported"
                )
            if not beside and _OF_A_MATRIX.search(last):
                raise ValueError(
                    f"{source} belongs to a missing matrix, or to a quantisation that config.json does not name"
                )

    def _keys_of(self, group: Group, model: Any) -> list[str]:
        """Of a group that cannot be traced, once the shapes of its results are checked."""
        first, wanted = group.sources[0], self.state[group.target]
        if group.is_renaming and not group.is_quantized:
            if isinstance(wanted, torch.Tensor) and first.shape != wanted.shape:
                self.misfits[group.target] = first
            return [group.target]
        dtypes = (torch.float32 if source.format else source.parts["data"].dtype for source in group.sources)
        outlines = (torch.empty(x.shape, dtype=y, device="meta") for x, y in zip(group.sources, dtypes, strict=True))
        try:
            shapes = {key: x.shape for key, x in group.convert(outlines, model).items()}
        except Exception:  # transformers' conversions raise all kinds, also for meta tensors
            if not (group.needs_us or is_experts(model.get_submodule(group.target.rpartition(".")[0]))):
                return [group.target]
            shapes = {group.target: torch.Size()}
        for key, shape in shapes.items():
            if key in self.state and shape != (expected := self.state[key].shape):
                fault = group.fault(expected[0] if len(expected) == 3 else 0)
                raise ValueError(f"{fault}; the model needs {key} of shape {tuple(expected)}")
        return [key for key in shapes if key in self.state]

    def sources(self, name: str) -> list[Stored]:
        """Of a candidate's matrices."""
        groups = (self.group_of.get(key) for key in _matrix_keys(name, self.candidates[name]))
        return [source for group in groups if group for source in group.sources]

    def stacks(self, name: str) -> dict[str, list[Matrix]]:
        """A candidate's matrices, by our layer's names for their stacks. Empty unless all are rows of its sources."""
        found = [self._stacks.get(key, {}) for key in _matrix_keys(name, self.candidates[name])]
        return {part: stack for parts in found for part, stack in parts.items()} if all(found) else {}

    def is_traced(self, key: str) -> bool:
        return key in self._stacks

    def refuse_misfit(self, key: str) -> None:
        source = self.misfits[key]
        raise ValueError(f"{source} has shape {source.shape}; expected {tuple(self.state[key].shape)}")


def _check_types(group: Group) -> None:
    if any("scale" in source.name.rpartition(".")[2] for source in group.sources):  # the model's conversion decodes it
        return
    for source in group.sources:
        if source.format is None and (dtype := source.parts["data"].dtype) not in FLOATS:
            found = "FP8" if dtype == torch.float8_e4m3fn else dtype
            raise ValueError(f"{source} is {found}, but its scales are missing, or config.json does not name them")
