"""Gives a model's tensors as its checkpoint has them, a layer at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from transformers.core_model_loading import dot_natural_key
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import logging

from finegemm.checkpoints.packings import Stored, are_scales
from finegemm.integrations.transformers.form import Form, float_keys
from finegemm.integrations.transformers.naming import count_of
from finegemm.nn.experts import Experts
from finegemm.nn.fused import BIASES, FUSED, FUSED_BIASES, PROJECTIONS, joined, unfused
from finegemm.nn.state import take
from finegemm.nn.weight import Weight

State = dict[str, Tensor]


def _fused(layer: Experts, stacks: list[Tensor], keys: tuple[str, str]) -> State:
    return dict(zip(keys, (joined(stacks[0], stacks[1], layer.interleaved), stacks[2]), strict=True))


class Writer:
    def __init__(self, form: Form, state: State) -> None:
        self.form, self.model = form, form.model
        self.states: dict[str, State] = {}  # of the layers
        self.plain: State = {}
        is_offloaded = hasattr(self.model, "hf_device_map")
        for key, x in state.items():
            name, _, last = key.rpartition(".")
            if type(x) not in (Tensor, torch.nn.Parameter) or (x.is_meta and not is_offloaded):
                raise ValueError(f"{key} is a {type(x).__name__} on {x.device}; gather the whole model first")
            if name in form.layers and last != "bias":
                self.states.setdefault(name, {})[last] = x
            elif key not in (self.model._keys_to_ignore_on_save or ()):
                self.plain[key] = x
        self.float_keys = dict.fromkeys(self.plain, True)
        self.float_keys |= {f"{name}.{key}": True for name in self.states for key in float_keys(form.layers[name])}
        self.plain = remove_tied_weights_from_state_dict(self.plain, self.model)

    def _fetched(self, key: str, x: Tensor) -> Tensor:
        return load_offloaded_parameter(self.model, key) if x.is_meta else x.detach()

    def _weights(self, name: str) -> tuple[dict[str, Weight], State]:
        """A layer's matrices or stacks, quantised, and the rest of its state."""
        layer = self.form.layers[name]
        state = {key: self._fetched(f"{name}.{key}", x) for key, x in self.states[name].items()}
        layer._in_own_form(state, "")
        weights, optional = {}, (layer._format.zero_points, layer._is_permuted)
        for part in layer._MATRICES:
            if (weight := take(state, part, layer._shape(part), layer._format)) is None:
                raise ValueError(f"the state_dict has only a part of {name}")
            if (weight.zero_points is not None, weight.permutation is not None) != optional:
                raise ValueError(f"the state_dict has {name} with other zero points or groups than the model; load it")
            weights[part] = Weight.of(weight.data, layer._format) if weight.scales is None else weight
        return weights, state

    def _quantized(self, name: str) -> Iterator[tuple[str, Tensor]]:
        layer, names, entries = self.form.layers[name], self.form.matrix_names[name], self.form.encoding.entries
        weights, rest = self._weights(name)
        for part, weight in weights.items():
            if not all(are_scales(x, layer._format) for x in (weight.scales, weight.global_scale) if x is not None):
                raise ValueError(f"{name}.{part} has values that are infinite or NaN, so no checkpoint is written")
        if not isinstance(layer, Experts):
            yield from entries(names["weight"], weights["weight"]).items()
        elif self.form.outlines[name].kind == "gpt-oss":
            data, scales = (
                _fused(layer, [getattr(weights[x], part) for x in PROJECTIONS], FUSED) for part in ("data", "scales")
            )
            for key in FUSED:
                yield from entries(names[key], Weight(data[key], scales[key], format=layer._format)).items()
            yield from ((names[key], x) for key, x in _fused(layer, [rest[x] for x in BIASES], FUSED_BIASES).items())
        else:
            for key, published in names.items():
                index, part, _ = key.split(".")
                yield from entries(published, weights[part].select(int(index))).items()

    def _float(self, key: str) -> Tensor:
        """A layer's is dequantised into the form of the module that it replaced."""
        if key in self.plain:
            return self._fetched(key, self.plain[key])
        name, _, last = key.rpartition(".")
        layer, (weights, rest) = self.form.layers[name], self._weights(name)
        if not isinstance(layer, Experts):
            values = weights["weight"].dequantize(layer.compute_dtype)
        elif last in FUSED_BIASES:
            return _fused(layer, [rest[x] for x in BIASES], FUSED_BIASES)[last]
        else:
            stacks = []
            for part in PROJECTIONS[:2] if last == FUSED[0] else PROJECTIONS[2:]:
                singles = (weights[part].select(i) for i in range(count_of(layer)))
                stacks.append(torch.stack([x.dequantize(layer.compute_dtype).cpu() for x in singles]))
            values = joined(stacks[0], stacks[1], layer.interleaved) if last == FUSED[0] else stacks[0]
        return values.mT if layer.transposed else values

    def _renamed(self, key: str, published: str) -> Iterator[tuple[str, Tensor]]:
        name, _, last = key.rpartition(".")
        if name not in self.form.unrolled:
            yield published, self._float(key)
            return
        for part, stack in unfused(last, self._float(key), True, False).items():
            yield from ((f"{published.removesuffix(last)}{i}.{part}.weight", x) for i, x in enumerate(stack))

    def _converted(self, keys: list[str]) -> Iterator[tuple[str, Tensor]]:
        yield from self.form.naming.published({key: self._float(key).cpu() for key in keys}).items()

    def _unused(self, source: Stored) -> Iterator[tuple[str, Tensor]]:
        if self.form.takes_unused(source):
            yield from self.form.encoding.entries(source.name, source.weight("cpu", False)).items()
        else:
            yield source.name, source.values("cpu", self.model.dtype if source.format else source.parts["data"].dtype)

    def tensors(self, unused: list[Stored]) -> Iterator[tuple[str, Tensor]]:
        widened = {name: self.form.layers[name] for name in self.states if name not in self.form.outlines}
        keys = [f"{name}.{key}" for name, layer in widened.items() for key in float_keys(layer) if key != "bias"]
        names, groups = self.form.naming.sorted([*self.plain, *keys])
        steps = {key: self._renamed(key, published) for key, published in names.items()}
        steps |= {keys[0]: self._converted(keys) for keys in groups}
        steps |= {name: self._quantized(name) for name in self.states if name in self.form.outlines}
        ordered = [steps[key] for key in sorted(steps, key=dot_natural_key)]  # so a layer's tensors lie together
        for step in logging.tqdm([*ordered, *map(self._unused, unused)], desc="Writing weights", leave=False):
            yield from step
