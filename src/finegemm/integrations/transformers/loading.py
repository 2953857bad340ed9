"""Which modules become our layers while a checkpoint is loaded, and the tensors that fill them.

transformers loads all plain floats itself. We read what is quantised or is to be, a matrix at a time: transformers would
keep every file mapped until the end, and stack a layer's experts in floats.
"""

import functools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import build_glob_alternation

from finegemm.base.formats import Format, fp8
from finegemm.checkpoints.packings import NEEDLESS, Stored
from finegemm.integrations.transformers import assembly
from finegemm.integrations.transformers.assembly import Matrix
from finegemm.integrations.transformers.routing import Group, SingleExperts, groups_of, stand_in, traced
from finegemm.nn import conversion
from finegemm.nn.fused import FUSED, FUSED_BIASES, layout_of, unfused
from finegemm.nn.layer import Layer
from finegemm.ops.checks import FLOATS

Job = Callable[[Any], dict[str, Tensor]]  # takes a device, and gives some of the model's state
_OF_A_QUANTISATION = re.compile("scale|zero|g_idx|transform|rotation")  # in the last part of a tensor's name


def _matrices_of(module: Module) -> tuple[str, ...]:
    """Of a float candidate."""
    return FUSED if conversion.is_experts(module) else ("weight",)


class Loading:
    """It is made from a float model on the meta device, and swaps that model's layers.

    Args:
        stored: the checkpoint's tensors.
        transforms: transformers' renamings and conversions for the model.
        format: for float matrices; None to leave them so, in a checkpoint that is quantised already.
    """

    def __init__(
        self,
        model: Any,
        stored: dict[str, Stored],
        transforms: list[Any],
        format: Format | None,
        skip: conversion.Skip,
        training: bool,
    ) -> None:
        self.model, self.format, self.training = model, format, training
        self.state = model.state_dict(keep_vars=True)
        self.groups, self.unused = groups_of(stored, model, self.state, transforms)
        self.kept_in_fp32 = model._get_dtype_plan(model.config.dtype)
        self.reasons_for = functools.cache(lambda format: conversion.reasons_to_skip(model, skip, training, format))
        self.originals = {name: model.get_submodule(name) for name in self.reasons_for(format or fp8())}
        self.jobs: dict[str, Job] = {}  # by a key that tells the device
        self.taken = {source.name for source in self.unused if NEEDLESS.search(source.name)}  # from transformers
        self.layers: dict[str, Layer] = {}
        self.reasons: dict[str, str] = {}  # why the other candidates stay
        self.late: dict[str, Format] = {}  # those that are converted once their floats are there

        self._check_unused()
        self._trace()
        chosen = {name: self._choose(name, module) for name, module in self.originals.items()}
        conversion.swap(model, chosen, self._layer)
        self.reasons = {name: reason for name, reason in chosen.items() if reason and name not in self.late}
        self._plan_jobs()

    def _check_unused(self) -> None:
        """A tensor beside a matrix that transformers would ignore may well change its values."""
        sources = (source for group in self.groups.values() for source in group.sources)
        beside = {source.name.removesuffix("weight") for source in sources if len(source.shape) > 1}
        for source in self.unused:
            start, _, last = source.name.rpartition(".")
            if f"{start}." in beside and _OF_A_QUANTISATION.search(last) and source.name not in self.taken:
                raise ValueError(
                    f"{source} belongs to a quantisation that config.json does not name, or that is unsupported"
                )

    def _trace(self) -> None:
        """Finds the rows of the candidates' matrices."""
        keys = {f"{name}.{x}" for name, module in self.originals.items() for x in _matrices_of(module)}
        self.rows: dict[str, list[tuple[str, list[Matrix]]]] = {}  # each with the layer's names for them
        self.group_of: dict[str, Group] = dict(self.groups)
        for group in self.groups.values():
            if group.target not in keys and not any(source.format for source in group.sources):
                self._note_results(group)
                continue
            self._check_types(group)
            if not (found := traced(group, self.model)):
                self._note_results(group)
                continue
            self.group_of |= dict.fromkeys(found[1], group)
            for key in keys & found[1].keys():
                name, _, last = key.rpartition(".")
                numbers, interleaved = found[1][key], layout_of(self.originals[name])[1]
                parts = {last: numbers[None]} if last == "weight" else unfused(last, numbers, False, interleaved)
                self.rows[key] = [(part, [found[0].pieces(x) for x in stack]) for part, stack in parts.items()]

    def _check_types(self, group: Group) -> None:
        if not any("scale" in source.name.rpartition(".")[2] for source in group.sources):  # or a conversion decodes
            for source in group.sources:
                if source.format is None and (dtype := source.parts["data"].dtype) not in FLOATS:
                    raise ValueError(
                        f"{source} is {'FP8' if dtype.is_floating_point else dtype}, but its scales are missing"
                    )

    def _note_results(self, group: Group) -> None:
        """Of a group that is not traced. Its results must have the model's shapes, unless transformers sees to that."""
        if group.converter is None and type(group) is Group and not group.sources[0].format:
            return
        outlines = (torch.empty(source.shape, device="meta") for source in group.sources)
        try:
            shapes = {key: x.shape for key, x in group.convert(outlines, self.model).items()}
        except Exception:  # transformers' conversions raise all kinds
            if not self._is_ours(group) and not conversion.is_experts(self._owner(group.target)):
                return
            shapes = {group.target: torch.Size()}
        for key, shape in shapes.items():
            if key in self.state and shape != self.state[key].shape:
                raise ValueError(f"{group.fault()}, but the model needs {key} of shape {tuple(self.state[key].shape)}")
        self.group_of |= dict.fromkeys(shapes, group)

    def _owner(self, key: str) -> Module:
        return self.model.get_submodule(key.rpartition(".")[0])

    def _is_ours(self, group: Group) -> bool:
        """transformers could not load it."""
        return isinstance(group, SingleExperts) or any(source.format for source in group.sources)

    def misfits(self) -> dict[str, Stored]:
        """The plain tensors that have another shape than the model's, by its keys."""
        plain = {key: x.sources[0] for key, x in self.groups.items() if x.converter is None and type(x) is Group}
        return {
            key: x
            for key, x in plain.items()
            if isinstance(self.state[key], Tensor) and x.shape != self.state[key].shape
        }

    def dtype_of(self, key: str) -> torch.dtype:
        is_kept = self.kept_in_fp32 and build_glob_alternation(list(self.kept_in_fp32))[0].search(key)
        return torch.float32 if is_kept else self.state[key].dtype

    def _sources_of(self, name: str) -> list[Stored]:
        keys = (f"{name}.{x}" for x in _matrices_of(self.originals[name]))
        return [source for key in keys if key in self.group_of for source in self.group_of[key].sources]

    def _matrices(self, name: str) -> dict[str, list[Matrix]]:
        """Empty unless all were traced."""
        found = [self.rows.get(f"{name}.{x}") for x in _matrices_of(self.originals[name])]
        return dict(part for parts in found for part in parts or ()) if all(found) else {}

    def _choose(self, name: str, module: Module) -> str | None:
        """Why the candidate stays while the checkpoint is loaded, if it does."""
        keys, matrices = [f"{name}.{key}" for key in module.state_dict()], self._matrices(name)
        formats = {source.format for source in self._sources_of(name)} - {None}
        own = assembly.common_format([x for stack in matrices.values() for x in stack])
        format = self.format or (fp8(power_of_two=bool(own and own.power_of_two)) if self.training else own)
        if reason := self.reasons_for(format or fp8())[name]:
            return reason
        tied = self.model.all_tied_weights_keys
        if own and all(tied[key] in self.group_of for key in keys if key in tied):
            for key in keys:  # it was quantised, so it differs from the tensor that it is tied to
                tied.pop(key, None)
        is_tied = bool({*tied, *tied.values()} & {*keys})
        if not is_tied and (any(key not in self.group_of for key in keys) or self.misfits_by_key.keys() & keys):
            return "the checkpoint lacks its weights"
        if any(self.dtype_of(key) != self.state[key].dtype for key in keys):
            return "transformers keeps it in FP32"
        if not (self.format or formats):
            return "its weight is tied to another module's" if is_tied else "the checkpoint has it unquantised"
        if format is None:
            return "the checkpoint has it in pieces whose formats or scales do not make one layer"
        if is_tied and not self.format:
            return "its weight is tied to another module's"
        if is_tied or self.training or not matrices:  # transformers unties what differs
            self.late[name] = format
            return "its floats come first"
        self._formats[id(module)] = format
        return None

    @functools.cached_property
    def misfits_by_key(self) -> dict[str, Stored]:
        return self.misfits()

    @functools.cached_property
    def _formats(self) -> dict[int, Format]:
        return {}

    def _layer(self, module: Module) -> Layer:
        return conversion.replacement(module, False, self._formats[id(module)]._replace(zero_points=False))

    def _plan_jobs(self) -> None:
        self.layers = {name: x for name in self.originals if isinstance(x := self.model.get_submodule(name), Layer)}
        for name, layer in self.layers.items():
            sources = [source for source in self._sources_of(name) if source.format]
            dtypes = {source.scale_dtype for source in sources}
            layer.open(
                torch.float32 if len(dtypes) > 1 else next(iter(dtypes), None),
                any(source.format and source.format.zero_points for source in sources),
                any(source.has_order for source in sources),
            )
            for part, matrices in self._matrices(name).items():
                outline = layer.held(part)
                key = f"{name}.{next(iter(layer._entries(part, outline)))}"
                self.jobs[key] = functools.partial(self._quantized, name, part, outline, matrices)

        results: dict[Group, list[str]] = {}
        for key, group in self.group_of.items():
            results.setdefault(group, []).append(key)
        for group, keys in results.items():
            filled = {key for key in keys if key in self.rows and key.rpartition(".")[0] in self.layers}
            has_biases = any(
                key.removeprefix(f"{name}.") in FUSED_BIASES
                for key in keys
                if (name := key.rpartition(".")[0]) in self.layers
            )
            if filled or has_biases or self._is_ours(group):
                self.taken |= {part.name for source in group.sources for part in source.parts.values()}
                if rest := [key for key in keys if key not in filled]:
                    self.jobs[next(iter(self._as_state(rest[0], self.state[rest[0]])))] = functools.partial(
                        self._floats, group, rest
                    )

    def _quantized(self, name: str, part: str, outline: Any, matrices: list[Matrix], device: Any) -> dict[str, Tensor]:
        layer = self.layers[name]
        weight = assembly.assembled(outline, matrices, layer.compute_dtype, device)
        return {f"{name}.{key}": x for key, x in layer._entries(part, weight).items()}

    def _as_state(self, key: str, x: Tensor) -> dict[str, Tensor]:
        """Our experts hold the gate's biases apart from the up ones."""
        name, _, last = key.rpartition(".")
        if name not in self.layers or last not in FUSED_BIASES:
            return {key: x}
        return {f"{name}.{part}": y for part, y in unfused(last, x, *layout_of(self.originals[name])).items()}

    def _floats(self, group: Group, keys: list[str], device: Any) -> dict[str, Tensor]:
        values = (source.values(device, self.dtype_of(group.target)) for source in group.sources)
        found = group.convert(values, stand_in(self.model, self.state.__getitem__))
        return {name: x.contiguous() for key in keys for name, x in self._as_state(key, found[key]).items()}

    def widened(self) -> Iterator[tuple[str, str]]:
        """The quantised tensors that the model holds as floats though nobody asked for that, each with the reason."""
        for key, group in self.group_of.items():
            name = key.rpartition(".")[0]
            reason = self.reasons.get(name, "it is no linear layer")
            is_float = name not in self.layers and name not in self.late and not reason.startswith("`skip`")
            if is_float and any(source.format for source in group.sources):
                yield key, reason

    def finish(self) -> None:
        """Once all tensors are in the model."""
        for key, source in self.misfits_by_key.items():  # transformers 5.17 takes any shape if there is a quantiser
            if self.model.get_parameter_or_buffer(key).shape == source.shape:
                raise ValueError(f"{source} has shape {source.shape}; expected {tuple(self.state[key].shape)}")
        for name, layer in self.layers.items():
            try:
                layer.close()
            except ValueError as error:
                raise ValueError(f"{self.model.name_or_path}: {name}.{error}") from None
        reasons: dict[str, str | None] = dict(self.reasons)
        for format in set(self.late.values()):
            now = conversion.reasons_to_skip(self.model, (), self.training, format)
            reasons |= {name: now[name] for name, wanted in self.late.items() if wanted == format}
        formats = {id(self.model.get_submodule(name)): format for name, format in self.late.items()}
        conversion.swap(self.model, reasons, lambda x: conversion.replacement(x, self.training, formats[id(x)]))
        if widened := list(self.widened()):
            warnings.warn(
                f"finegemm: {len(widened)} quantised tensors are held as floats, such as {widened[0][0]}, because "
                f"{widened[0][1]}",
                stacklevel=2,
            )
