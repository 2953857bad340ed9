"""What the layers share: weights that are either float masters, or quantised with scales."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finegemm.base.formats import E8M0, USUAL_ZERO_POINT, Format, fp8, from_text
from finegemm.base.quantized import Quantized, from_parts
from finegemm.nn.state import SCALE_SUFFIX, entries_of, scale_suffix, take
from finegemm.nn.weight import Weight
from finegemm.ops.checks import FLOATS, HALVES, RESULT_TYPES, check_tensor

_OTHER_BUFFERS = _ZERO_POINTS, _GLOBAL_SCALE, _GLOBAL_DIVISOR = "_zero_points", "_multiplier", "_global_scale"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}  # by size


def _scale_dtype(format: Format, source: Weight) -> torch.dtype:
    """In which a layer holds the scales that it copies from the source, or makes of it."""
    if source.scales is not None and source.scales.dtype in format.scale_types:
        return source.scales.dtype
    dtype = format.scale_dtype_for(source.data.dtype)
    return torch.uint8 if dtype == E8M0 else dtype


class Layer(torch.nn.Module):
    """Its only buffers are the tensors of quantised weights."""

    trainable: bool
    keeps_weights = True  # in FP8, from the forward to the backward pass
    _format: Format  # of the weights for inference
    _MATRICES: tuple[str, ...]  # the buffers of a frozen layer's data; the others' names add a suffix

    def __new__(cls, *arguments: Any, **keywords: Any) -> Any:
        from finegemm.nn import pretrained  # here, because it imports the layers

        pretrained.install()  # not in __init__, which unpickling leaves out
        return super().__new__(cls)

    # Pickles are stored data, so they name no class of ours but the layer's. The first release's have no format.

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format": self._format.text}

    def __setstate__(self, state: dict[str, Any]) -> None:
        power_of_two = state.pop("power_of_two", False)
        format = from_text(state["_format"]) if "_format" in state else fp8(power_of_two=power_of_two)
        super().__setstate__(state | {"_format": format})

    @property
    def format(self) -> str:
        return self._format.name

    @property
    def block(self) -> tuple[int | None, int | None]:
        return self._format.public_block

    @property
    def power_of_two(self) -> bool:
        return self._format.power_of_two

    def extra_repr(self) -> str:
        format = "" if self._format.is_block_fp8 else f", format={self.format!r}, block={self.block}"
        return f"trainable={self.trainable}{format}"

    def weights(self) -> dict[str, Weight]:
        """Views of its matrices, by their keys in published checkpoints."""
        raise NotImplementedError

    def _in_published_form(self, state: dict[str, Tensor], prefix: str) -> None:
        """Rewrites any entries that have another form."""

    def _add_buffers(self, name: str, like: Tensor, transposed: bool = False) -> None:
        """Blank ones, for the values of `like`, or for their transposes."""
        format, shape = self._format, like.shape
        blanks = {
            "": (format.data_shape(shape), format.dtype),
            scale_suffix(format): (format.scales_shape(shape), _scale_dtype(format, Weight(like))),
        }
        if format.global_scale:
            blanks |= dict.fromkeys((_GLOBAL_SCALE, _GLOBAL_DIVISOR), ((*shape[:-2], 1, 1), torch.float32))
        for suffix, (sides, dtype) in blanks.items():
            blank = torch.empty(sides, dtype=dtype, device=like.device)
            self.register_buffer(name + suffix, blank.mT if transposed else blank)

    def _held(self, name: str) -> Weight:
        suffixes = "", scale_suffix(self._format), *_OTHER_BUFFERS
        return Weight._make([*(self._buffers.get(name + suffix) for suffix in suffixes), self._format])

    def _quantized(self, name: str, transposed: bool = False) -> Quantized:
        own: Any = self._buffers  # as attributes they take a microsecond each
        if (scales := own.get(name + SCALE_SUFFIX)) is not None:
            return from_parts((own[name], scales), self._format, transposed)
        format, parts = self._format, (own[name], own[name + "_scale"])
        if format.zero_points or format.global_scale:
            third = own[name + (_ZERO_POINTS if format.zero_points else _GLOBAL_SCALE)]
            return from_parts((*parts, third), format, transposed)
        return from_parts(parts, format, transposed)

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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Lets `.to()` and its like move the buffers, but never cast them."""

        def sparing_buffers(tensor: Tensor) -> Tensor:
            if not any(tensor is buffer for buffer in self._buffers.values()):
                return fn(tensor)
            bits = tensor.view(_INTEGERS[tensor.itemsize])
            moved = fn(bits)
            return moved.view(tensor.dtype) if moved.dtype == bits.dtype else tensor.to(moved.device)

        return super()._apply(sparing_buffers, recurse)

    def _save_weights(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for name, weight in self.weights().items():
            for suffix, tensor in entries_of(weight).items():
                destination[prefix + name + suffix] = tensor if keep_vars else tensor.detach()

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
        if not (masters and all(prefix + name in state and state[prefix + name].dtype in FLOATS for name in masters)):
            self._in_published_form(state, prefix)
            given = [x for key, x in state.items() if key.startswith(prefix) and not key.endswith("_shape")]
            is_meta = getattr(self, (masters or self._MATRICES)[0]).is_meta
            if given and is_meta and metadata.get("assign_to_params_buffers"):
                self.to_empty(device=given[0].device)
            sources = {}
            for name, target in self.weights().items():
                try:
                    if source := take(state, prefix + name, target.shape, self._format):
                        sources[name] = source
                    else:
                        missing.append(prefix + name)
                except ValueError as error:
                    errors.append(str(error))
            self.take_weights(sources)
            state.update({prefix + name: getattr(self, name) for name in (*masters, *self._buffers)})  # they are done
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def take_weights(self, sources: dict[str, Weight]) -> None:
        """Of all its matrices, or some."""
        if not self.trainable:
            self._make_room(list((self.weights() | sources).values()))
        for name, target in self.weights().items():
            if name in sources and not target.data.is_meta:
                target.fill(sources[name])

    def _make_room(self, weights: list[Weight]) -> None:
        """Its scales take the type of theirs, and it has zero points if they do. Else no buffer is replaced."""
        dtypes = {_scale_dtype(self._format, weight) for weight in weights}
        has_zero_points = any(weight.zero_points is not None for weight in weights)
        for name in self._MATRICES if weights else ():
            scales = getattr(self, key := name + scale_suffix(self._format))
            if dtypes != {scales.dtype}:
                self._buffers[key] = scales.float().to(next(iter(dtypes)) if len(dtypes) == 1 else torch.float32)
            if not has_zero_points:
                self._buffers.pop(name + _ZERO_POINTS, None)
            elif not self._format.zero_points:
                self._buffers[name + _ZERO_POINTS] = torch.full_like(scales, USUAL_ZERO_POINT, dtype=torch.uint8)
        self._format = self._format._replace(zero_points=has_zero_points)
