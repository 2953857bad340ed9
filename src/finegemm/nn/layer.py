"""What the layers share: weights that are either float masters, or quantised with scales."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from finegemm.base.formats import Format, fp8, from_text
from finegemm.base.quantized import Quantized, from_parts
from finegemm.nn.sharding import Sharding, is_dtensor
from finegemm.nn.state import SCALE_SUFFIX, SUFFIXES, data_suffix, entries_of, scale_suffix, take
from finegemm.nn.values import Values, warn_of_no_gradient
from finegemm.nn.weight import Weight
from finegemm.ops.checks import FLOATS, HALVES, RESULT_TYPES, check_tensor

_MULTIPLIER = "_multiplier"  # the reciprocal of the state's global scale
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by size


def _suffixes(format: Format) -> tuple[str, ...]:
    """Of the buffers, in the order of a Weight's fields."""
    return data_suffix(format), scale_suffix(format), "_zero_point", _MULTIPLIER, "_global_scale", "_permutation"


class Layer(Module):
    """A frozen layer's buffers are its quantised weights, as the kernels read them, under the keys of its state.

    Libraries that load, shard or offload a model tensor by tensor do so only for parameters, and expect them to be the
    state's very entries. For them a layer *opens*: its entries become frozen parameters, which each call parses. It
    does not stay so, since much code casts to the type of a model's first parameter.
    """

    trainable: bool
    keeps_weights = True  # in FP8, from the forward to the backward pass
    transposed = False  # the module that it replaced had its float weights as [K, N]
    is_open = False
    _format: Format  # of the weights for inference
    _dtype: torch.dtype  # of a frozen weight's values
    _is_permuted = _is_walked = False
    _hf_quantized_needs_local_tp = False  # transformers' tensor parallelism then passes plain tensors
    _watch: Callable[[bool], None] | None = None  # see advice.py
    _MATRICES: tuple[str, ...]  # the keys of a frozen layer's tensors add a suffix to these

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        from finegemm.nn import pretrained  # here, because it imports the layers

        pretrained.install()  # not in __init__, which unpickling leaves out
        return super().__new__(cls)

    def __init__(self, trainable: bool, format: Format, dtype: torch.dtype) -> None:
        Module.__init__(self)  # torch.nn.Linear's would make a weight
        self.trainable, self._format, self._dtype = trainable, format, dtype
        self._shardings: dict[str, Sharding] = {}

    # Pickles are stored data, so they name no class of ours but the layer's. The first release's have no format.

    def __getstate__(self) -> dict[str, Any]:
        self._restore_codes()
        return super().__getstate__() | {"_format": self._format.text, "_watch": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        power_of_two, bias = state.pop("power_of_two", False), state["_parameters"].get("bias")
        format = from_text(state["_format"]) if "_format" in state else fp8(power_of_two=power_of_two)
        defaults: dict[str, Any] = {"_dtype": torch.bfloat16 if bias is None else bias.dtype, "_shardings": {}}
        super().__setstate__(defaults | state | {"_format": format})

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

    def extra_repr(self) -> str:
        format = "" if self._format.is_block_fp8 else f", format={self.format!r}, block={self.block}"
        return f"trainable={self.trainable}{format}"

    # What a kind of layer says of itself.

    def _shape(self, name: str) -> tuple[int, ...]:
        raise NotImplementedError

    def _masters(self) -> dict[str, Tensor]:
        """Views of a trainable layer's matrices."""
        raise NotImplementedError

    def _is_stored_transposed(self) -> bool:
        return False

    def _in_own_form(self, state: dict[str, Tensor], prefix: str) -> None:
        """Rewrites any entries that have another layout than its matrices."""

    def _targets(self, keys: list[str], prefix: str) -> dict[str, Weight]:
        """What a state with those keys fills."""
        return self.weights()

    # The weights.

    @property
    def _tensors(self) -> dict[str, Any]:
        return self._parameters if self.is_open else self._buffers

    @property
    def _data(self) -> Any:
        """Of one matrix."""
        name = self._MATRICES[-1]
        return getattr(self, name) if self.trainable else self._tensors[name + data_suffix(self._format)]

    @property
    def _is_meta(self) -> bool:
        return self._data.is_meta

    def _as_stored(self, weight: Weight) -> Weight:
        """Or the other way round."""
        return weight.map(lambda x: x.mT) if self._is_stored_transposed() else weight

    def _restore_codes(self) -> None:
        """accelerate takes `weight` for the data: it moves that and stores the result, or casts the data like it."""
        for name in () if self.trainable or self._format.bits == 4 else self._MATRICES:
            if (given := self._tensors[name]).dtype == self._format.dtype:
                continue
            codes = given.codes if isinstance(given, Values) else given.detach().to(self._format.dtype)
            if not (isinstance(given, Values) or given.is_meta or torch.equal(codes.to(given.dtype), given)):
                raise ValueError(
                    f"{name} of a frozen layer was replaced by {given.dtype} values; give those to load_state_dict"
                )
            self._tensors[name] = Parameter(codes, False) if self.is_open else codes

    def held(self, name: str) -> Weight:
        """A matrix, or a stack of them, as [N, K]."""
        if self.trainable:
            return Weight(self._masters()[name])
        self._restore_codes()
        if self.is_open:
            entries = {key: x.detach() for key, x in self._parameters.items() if x is not None}
            self._in_own_form(entries, "")
            return self._take(entries, "", name, self._shape(name))  # type: ignore[return-value]
        tensors = (self._buffers.get(name + suffix) for suffix in _suffixes(self._format))
        return self._as_stored(Weight._make([*tensors, self._format]))

    def weights(self) -> dict[str, Weight]:
        """Views of its matrices, by their keys in published checkpoints."""
        return {name: self.held(name) for name in self._MATRICES}

    def _hold(self, weights: dict[str, Weight], room_for: Iterable[Weight] = ()) -> None:
        """With the type of scales, and the optional parts, that the latter need; or else that they have."""
        others, format = [*room_for] or [*weights.values()], self._format
        dtypes = {x.scale_dtype(format) for x in others}
        has_zero_points = any(x.zero_points is not None for x in others)
        self._is_permuted = any(x.permutation is not None for x in others)
        room = dtypes.pop() if len(dtypes) == 1 else torch.float32, has_zero_points, self._is_permuted
        self._format, self.is_open = format._replace(zero_points=has_zero_points), False
        for name, weight in weights.items():
            self._forget(name)
            tensors = dict(zip(_suffixes(format), self._as_stored(weight.with_room(*room)), strict=False))
            if format.name == "int4":  # only because each key of a state must be an attribute
                tensors["_shape"] = torch.tensor(self._shape(name)[-2:], device=weight.data.device)
            self._buffers.update({name + suffix: x for suffix, x in tensors.items() if isinstance(x, Tensor)})
            if format.global_scale:
                self._non_persistent_buffers_set.add(name + _MULTIPLIER)

    def _forget(self, name: str) -> None:
        for key in (name + suffix for suffix in (*SUFFIXES, _MULTIPLIER)):
            self._parameters.pop(key, None), self._buffers.pop(key, None)
            self._non_persistent_buffers_set.discard(key)

    def adopt(self, name: str, weight: Weight) -> None:
        """Holds those very tensors as one of its matrices or stacks. Float values are quantised."""
        if fault := weight._replace(format=self._format).misfit(self._shape(name)):
            raise ValueError(f"{name} {fault}")
        self._replace(name, Weight.of(weight.data, self._format) if weight.scales is None else weight)

    def freeze(self, name: str, values: Tensor, sharding: Sharding | None) -> None:
        """Holds those float values as one of its matrices or stacks; or this rank's shard of them."""
        if sharding is None:
            return self.adopt(name, Weight(values))
        self._shard(name, sharding)
        self._replace(name, self._take({name: values.detach()}, "", name, sharding.shape))  # type: ignore[arg-type]

    def _replace(self, name: str, weight: Weight) -> None:
        weights = Layer.weights(self) | {name: weight._replace(format=self._format)}
        self._hold(weights, [x for x in weights.values() if not x.data.is_meta] or [weights[name]])

    def _quantized(self, name: str, transposed: bool = False) -> Quantized:
        own, format = self._buffers, self._format  # as attributes, buffers take a microsecond each
        data: Any = own.get(name + "_packed" if format.bits == 4 else name)
        if data is None or data.dtype is not format.dtype:
            return self.held(name).quantized.mT if transposed else self.held(name).quantized
        scales: Any = own.get(name + "_scale")
        if scales is None:
            return from_parts((data, own[name + SCALE_SUFFIX]), format, transposed)  # type: ignore[arg-type]
        if format.zero_points or format.global_scale:
            third: Any = own[name + ("_zero_point" if format.zero_points else _MULTIPLIER)]
            return from_parts((data, scales, third), format, transposed)
        return from_parts((data, scales), format, transposed)

    def _result_type(self, x: Tensor) -> torch.dtype:
        if type(x) is not Tensor or x.dtype not in RESULT_TYPES:  # the operations refuse the rest
            check_tensor("the input", x, RESULT_TYPES)
        kind = "cuda" if x.is_cuda else "cpu" if x.is_cpu else x.device.type  # the device is slow to ask for its type
        return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype

    def _operand(self, x: Tensor, result_type: torch.dtype) -> Tensor:
        """Weights that are widened need 16-bit activations."""
        if x.dtype != torch.float32 or self._format.is_block_fp8 or self._format.is_rowwise_fp8:
            return x
        return x.to(result_type if result_type in HALVES else torch.bfloat16)

    # What other libraries see.

    def _shows_values(self, name: str) -> bool:
        """Whoever fills an open layer sees the entry itself: a loader, or accelerate as it walks the parameters."""
        if name not in self._MATRICES or self.trainable:
            return False
        return not self.is_open or ("_hf_hook" in self.__dict__ and not self._is_walked)

    def named_parameters(self, *arguments: Any, **keywords: Any) -> Iterator[tuple[str, Parameter]]:
        """Offloading casts an entry to the type of its attribute before each transfer, which would cost more."""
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
        codes, written = self._tensors[name + data_suffix(self._format)], partial(self._enter, name)
        values = Values(weight, codes, self._dtype, written if self.is_open else None)
        return self._shardings[name].joined(values) if name in self._shardings else values

    def __getattr__(self, name: str) -> Any:
        if not self._shows_values(name):
            return super().__getattr__(name)
        if name in self._parameters and (entry := self._tensors[name]).is_meta:  # accelerate compares their shapes
            return Parameter(torch.empty_like(entry, dtype=self._dtype), False)
        return self._values(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._MATRICES and self._shows_values(name):
            return self._assign(name, value)
        if name == "_old_forward":  # accelerate is about to attach a hook
            self.open()
        super().__setattr__(name, value)
        if name == "_hf_hook":
            self.close()

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        if name == "_hf_hook":
            self.close()

    def _assign(self, name: str, value: Any) -> None:
        if not isinstance(value, Tensor) or value.dtype not in (*FLOATS, self._format.dtype):
            raise TypeError(f"{name} is {getattr(value, 'dtype', type(value).__name__)}; expected float values")
        if value.dtype in FLOATS:
            getattr(self, name).data = value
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets `.to()` and its like move the quantised weights, but never cast them."""
        if self.trainable:
            return super()._apply(fn, recurse)
        self._restore_codes()
        spared = {id(x) for key, x in self._tensors.items() if not key.endswith("bias")}

        def sparing(tensor: Tensor) -> Tensor:
            if id(tensor) not in spared:
                return fn(tensor)
            bits = tensor.view(_INTEGERS[tensor.itemsize])
            moved = fn(bits)
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        if (dtype := fn(torch.empty(0, dtype=self._dtype, device=self._data.device)).dtype) in FLOATS:
            self._dtype = dtype
        return super()._apply(sparing, recurse)

    # The state.

    def _entries(self, name: str, weight: Weight) -> dict[str, Tensor]:
        write = self._shardings[name].entries_of if name in self._shardings else entries_of
        return {name + suffix: x for suffix, x in write(self._as_stored(weight)).items()}

    def _enter(self, name: str, weight: Weight) -> None:
        self._forget(name)
        entries = self._entries(name, weight)
        self._parameters.update({key: Parameter(x.to(weight.data.device), False) for key, x in entries.items()})

    def open(
        self, scale_dtype: torch.dtype | None = None, zero_points: bool = False, permutation: bool = False
    ) -> None:
        """Makes its state's entries its parameters. The arguments make room for a checkpoint's."""
        if self.trainable:
            return
        for name, weight in Layer.weights(self).items():
            room = zero_points or weight.zero_points is not None, permutation or weight.permutation is not None
            self._enter(name, weight.with_room(scale_dtype or weight.scale_dtype(self._format), *room))
            self._is_permuted = room[1]
        self.is_open = True

    def close(self) -> None:
        """Checks its entries, and makes buffers of them, unless they are offloaded. Every rank must call it."""
        entries: dict[str, Any] = {key: x for key, x in self._parameters.items() if x is not None}
        if not self.is_open or any(x.is_meta for key, x in entries.items() if not key.endswith(("_shape", "bias"))):
            return
        for name in self._MATRICES:
            if is_dtensor(data := entries[name + data_suffix(self._format)]):
                self._shard(name, Sharding.of(data, (*data.shape[:-2], *self._shape(name)[-2:])))
        self._hold(Layer.weights(self))

    def _shard(self, name: str, sharding: Sharding) -> None:
        """From now on it takes only this rank's part of that matrix."""
        self._shardings[name], self._hf_quantized_needs_local_tp = sharding, True

    def _take(self, state: dict[str, Any], prefix: str, name: str, shape: tuple[int, ...]) -> Weight | None:
        key, sharding = prefix + name, self._shardings.get(name)
        if sharding is None:
            return take(state, key, shape, self._format)
        given = {suffix: state.pop(key + suffix) for suffix in SUFFIXES if key + suffix in state}
        try:
            local = given and sharding.local(given, self._format)
        except ValueError as error:
            raise ValueError(f"{key} {error}") from None
        return take({key + suffix: x for suffix, x in local.items()}, key, sharding.local_shape, self._format)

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
                self._hold(Layer.weights(self))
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
            self._hold(Layer.weights(self), (targets | sources).values())
            targets = self._targets(keys, prefix)
        for name, source in sources.items():
            targets[name].fill(source)
