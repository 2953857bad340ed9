"""What the layers share: their results' types, and what torch and other libraries see of their weights."""

import sys
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from finegemm.base.quantized import Quantized, from_parts
from finegemm.nn.gathered import Gathered
from finegemm.nn.sharding import local_part
from finegemm.nn.snapshot import Snapshot, is_in_a_graph
from finegemm.nn.state import SCALE_SUFFIX, data_suffix
from finegemm.nn.storage import MULTIPLIER, Storage
from finegemm.nn.values import Values, warn_of_no_gradient
from finegemm.nn.weight import Weight
from finegemm.ops.checks import FLOATS, HALVES, RESULT_TYPES, check_tensor
from finegemm.ops.training import DEFAULT_RECIPE, Weights, check_recipe


class Layer(Storage):
    keeps_weights = True  # in FP8, from the forward to the backward pass
    transposed = False  # the module that it replaced had its float weights as [K, N]
    _recipe = DEFAULT_RECIPE
    _is_offloaded = _is_walked = False
    _snapshots: Mapping[str, Snapshot] = {}  # by its masters' names, inside `quantized_once`
    _MASTERS: tuple[str, ...]  # a trainable layer's parameters that are multiplied in FP8
    _watch: Callable[[bool], None] | None = None  # see advice.py

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        from finegemm.nn import pretrained  # here, because it imports the layers

        pretrained.install()  # not in __init__, which unpickling leaves out
        return super().__new__(cls)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_watch": None, "_snapshots": {}}

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def block(self) -> tuple[int | None, int | None]:
        return self._format.public_block

    @property
    def power_of_two(self) -> bool:
        return self._format.power_of_two

    @property
    def compute_dtype(self) -> torch.dtype:
        """Of its weights' values. peft gives adapters this type."""
        return self._data.dtype if self.trainable else self._dtype

    @property
    def recipe(self) -> str:
        return self._recipe

    @recipe.setter
    def recipe(self, name: str) -> None:
        check_recipe(name)
        self._recipe = name

    def extra_repr(self) -> str:
        format = "" if self._format.is_block_fp8 else f", format={self.format!r}, block={self.block}"
        return f"trainable={self.trainable}{format}" + f", recipe={self.recipe!r}" * (self.recipe != DEFAULT_RECIPE)

    def weights(self) -> dict[str, Weight]:
        """Views of its matrices, by their keys in published checkpoints."""
        return self._all_held()

    def _targets(self, keys: list[str], prefix: str) -> dict[str, Weight]:
        """What a state with those keys fills."""
        return self.weights()

    # For `forward`, where each microsecond counts.

    def _quantized(self, name: str, transposed: bool = False) -> Quantized:
        own: Any = self._buffers  # as attributes they take a microsecond each
        format = self._format
        data = own.get(name)
        if data is None:
            data = own.get(name + "_packed")
        if data is None or data.dtype is not format.dtype:  # it is open, or its codes need restoring
            return self.held(name).quantized.mT if transposed else self.held(name).quantized
        if (scales := own.get(name + SCALE_SUFFIX)) is not None:
            return from_parts((data, scales), format, transposed)
        if format.zero_points or format.global_scale:
            third = own[name + ("_zero_point" if format.zero_points else MULTIPLIER)]
            return from_parts((data, own[name + "_scale"], third), format, transposed)
        return from_parts((data, own[name + "_scale"]), format, transposed)

    def _trained(self, name: str, transposed: bool = False) -> Weights:
        master = getattr(self, name)
        if isinstance(master, Gathered):
            return Weights(master, rows=master.rows)
        weights = Weights(master.mT if transposed else master, self.keeps_weights)
        if is_in_a_graph(master) or name not in self._snapshots or self._snapshots[name].master is not master:
            return weights
        return self._snapshots[name].filled_in(weights)

    def _result_type(self, x: Tensor) -> torch.dtype:
        if type(x) is not Tensor or x.dtype not in RESULT_TYPES:  # the operations refuse the rest
            check_tensor("the input", x, RESULT_TYPES)
        kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the device is slow to ask for its type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype

    def _operand(self, x: Tensor, result_type: torch.dtype) -> Tensor:
        """Weights that are widened need 16-bit activations."""
        if x.dtype != torch.float32 or self._format.is_plain_fp8:
            return x
        return x.to(result_type if result_type in HALVES else torch.bfloat16)

    # What other libraries see.

    def _shows_values(self, name: str) -> bool:
        """Whoever fills an open layer sees the entry itself: a loader, or accelerate as it walks the parameters.

        But accelerate casts what it brings in to the type that it sees, and only a float type lets `_restore_codes`
        tell codes from the values of a float checkpoint. The cast is slow, so it is needed until that has passed once.
        """
        if name not in self._MATRICES or self.trainable:
            return False
        if self.is_open and self._is_offloaded and self._is_walked:
            return not self._has_restored_codes and self._tensors[name + data_suffix(self._format)].is_meta
        return self._is_offloaded or not self.is_open

    def named_parameters(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, Parameter]]:
        for item in super().named_parameters(*arguments, **keywords):
            try:
                vars(self)["_is_walked"] = True
                yield item
            finally:
                vars(self)["_is_walked"] = False

    def _values(self, name: str) -> Tensor:
        weight = self.held(name)
        if torch.compiler.is_compiling():
            return weight.dequantize(self._dtype)
        codes = self._tensors[name + data_suffix(self._format)]
        values = Values(weight, codes, self._dtype, partial(self._write, name))
        return self._shardings[name].joined(values) if name in self._shardings else values

    def _write(self, name: str, weight: Weight, values: Weight) -> None:
        if self._shardings:  # the ranks would no longer agree on the scales that they share
            raise ValueError("a sharded frozen weight cannot be changed; merge adapters without tensor parallelism")
        weight.fill(values)
        if self.is_open:  # some entries are packed copies
            self._enter(name, weight)
        self._note_change()

    def _is_read_with_scales(self, name: str) -> bool:
        """Code that names a matrix's `_scale_inv` takes the matrix for FP8 codes, and would scale its values twice."""
        if torch.compiler.is_compiling() or not self._format.is_block_fp8:
            return False
        return name + SCALE_SUFFIX in sys._getframe(2).f_code.co_names

    def __getattr__(self, name: str) -> Any:
        if not self._shows_values(name) or self._is_read_with_scales(name):
            return super().__getattr__(name)
        if name in self._parameters and (entry := self._tensors[name]).is_meta:  # accelerate compares their shapes
            return Parameter(torch.empty_like(entry, dtype=self._dtype), False)
        return self._values(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._MATRICES and self._shows_values(name):
            return self._assign(name, value)
        if name == "_old_forward":  # accelerate is about to attach a hook
            self.open()
            self._is_offloaded = self._has_restored_codes = False
        super().__setattr__(name, value)
        if name == "_hf_hook":
            self.close()
            self._is_offloaded = self.is_open

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "_hf_hook":
            self.close()

    def _assign(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor) or value.dtype not in (*FLOATS, self._format.dtype):
            raise TypeError(f"{name} is {getattr(value, 'dtype', type(value).__name__)}; expected float values")
        if value.dtype in FLOATS:
            local_part(getattr(self, name)).data = local_part(value)
        else:
            self._tensors[name + data_suffix(self._format)] = value

    def train(self, mode: bool = True) -> Any:
        if self._watch:
            self._watch(mode)
        return super().train(mode)

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad and not self.trainable:
            warn_of_no_gradient()
        return super().requires_grad_(requires_grad)

    # The state.

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._restore_codes()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if self.trainable or self.is_open else self._MATRICES:
            for key, x in self._entries(name, self.held(name)).items():
                destination[prefix + key] = x if keep_vars else x.detach()

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: dict[str, Any],
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        """Takes float weights, or those in its format. torch's own would cast the data without their scales."""
        masters = [name for name, x in self._parameters.items() if self.trainable and x is not None and x.ndim > 1]
        was_open = self.is_open
        if not (masters and all(prefix + name in state and state[prefix + name].dtype in FLOATS for name in masters)):
            if was_open:
                self._hold(self._all_held())
            given = {key[len(prefix) :]: x for key, x in state.items() if key.startswith(prefix)}
            devices = [x.device for key, x in given.items() if isinstance(x, Tensor) and not key.endswith("_shape")]
            if devices and self._is_meta and metadata.get("assign_to_params_buffers"):
                self.to_empty(device=devices[0])
            self._in_own_form(state, prefix)
            self._load_weights(state, prefix, [key for key in given if not key.endswith("bias")], missing, errors)
            done = {name: self._parameters[name] for name in masters} | self._buffers
            state.update({prefix + key: x for key, x in done.items() if key not in self._non_persistent_buffers_set})
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        if was_open:
            self.open()
        self._note_change()

    def _load_weights(
        self, state: dict[str, Any], prefix: str, keys: list[str], missing: list[str], errors: list[str]
    ) -> None:
        targets, sources = self._targets(keys, prefix), {}
        for name, target in targets.items():
            try:
                if source := self._take(state, prefix, name, target.shape):
                    sources[name] = source
                else:
                    missing.append(prefix + name + data_suffix(self._format))
            except ValueError as error:
                errors.append(str(error))
        if sources and not self.trainable:  # a buffer is replaced only if it has no room for them
            self._hold(self._all_held(), (targets | sources).values())
            targets = self._targets(keys, prefix)
        for name, source in sources.items():
            targets[name].fill(source)
