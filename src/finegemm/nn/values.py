"""A frozen layer's `weight`, for code that expects floats there. Raw codes would pass for values, with no error."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from finegemm.base.torch_private import tree_map_only, wrapper_like, written_arguments
from finegemm.nn.weight import Weight, title

Path = tuple[Callable[[Tensor], Tensor], ...]
Fill = Callable[[Weight, Weight], None]  # as Weight.fill
aten = torch.ops.aten


def warn_of_no_gradient() -> None:
    warnings.warn(
        "finegemm: a frozen layer's weight gets no gradient, so it will not learn; to train it, name the layer in "
        "`skip`, or pass training=True",
        stacklevel=3,
    )


class Values(Tensor):
    """A view of a quantised matrix as floats. Reading dequantises it, and writing quantises it again."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    _is_param = True  # for isinstance(x, torch.nn.Parameter)
    _is_hf_initialized = True  # or transformers would draw it anew

    weight: Weight
    codes: Tensor  # the data, as the layer stores it
    refill: Fill
    whole: Tensor  # on the meta device
    path: Path  # of the views that lead from the whole matrix to this

    def __new__(
        cls,
        weight: Weight,
        codes: Tensor,
        dtype: torch.dtype,
        refill: Fill,
        path: Path = (),
    ) -> "Values":
        with torch.inference_mode(False):  # an inference tensor cannot be a view of another kind
            whole = torch.empty(weight.shape, dtype=dtype, device="meta")
            self = wrapper_like(cls, _follow(path, whole), codes.device)
        self.weight, self.codes, self.refill, self.whole, self.path = weight, codes, refill, whole, path
        return self

    def _view(self, *steps: Callable[[Tensor], Tensor]) -> "Values":
        return Values(self.weight, self.codes, self.whole.dtype, self.refill, self.path + steps)

    def _read_whole(self) -> Tensor:
        return self.weight.dequantize(self.whole.dtype).contiguous()

    def _write_whole(self, values: Tensor) -> None:
        self.refill(self.weight, Weight(values))
        if not self.is_meta:
            warnings.warn(
                f"finegemm: a frozen weight was changed, as by merging an adapter, and is quantised to "
                f"{title(self.weight.format)} again. That rounding can erase a small change, so keep adapters apart, "
                "or merge them into the float model",
                stacklevel=3,
            )

    def dequantize(self) -> Tensor:
        return _follow(self.path, self._read_whole())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        (first, *rest), kwargs = args, kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # as in inference mode
            return result
        if isinstance(first, cls):
            if func is aten.detach.default:
                return first._view()
            if func.is_view:
                if isinstance(found := func(_follow(first.path, first.whole), *rest, **kwargs), Tensor):
                    return first._view(lambda x: func(x, *rest, **kwargs))
                return [first._view(lambda x, i=i: func(x, *rest, **kwargs)[i]) for i in range(len(found))]  # type: ignore[misc]
            # accelerate moves `weight`, and stores the result as the layer's data.
            device = kwargs.get("device") if func is aten._to_copy.default else None
            if device is not None and kwargs.get("dtype") in (None, first.dtype):
                codes = first.codes.to(device, copy=True)
                moved = first.weight.map(lambda x: x.to(device, copy=True))
                return Values(moved, codes, first.whole.dtype, Weight.fill, first.path)
        return cls._on_floats(func, args, kwargs)

    @classmethod
    def _on_floats(cls, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        wholes: dict[int, Tensor] = {}  # views of one matrix stay so

        def read(x: Values) -> Tensor:
            if id(x.weight) not in wholes:
                wholes[id(x.weight)] = x._read_whole()
            return _follow(x.path, wholes[id(x.weight)])

        plain_args, plain_kwargs = tree_map_only(cls, read, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        for target in (written := written_arguments(func, args, kwargs)):
            tree_map_only(cls, lambda x: x._write_whole(wholes[id(x.weight)]), target)
        return written[0] if written and isinstance(result, Tensor) else result

    def assign(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise ValueError(
                f"a frozen weight of shape {tuple(self.shape)} cannot become {tuple(values.shape)}; make a new layer"
            )
        # `weight.data += x` ends by assigning the view that it has just changed.
        is_same = isinstance(values, Values) and values.codes is self.codes and values.stride() == self.stride()
        if not is_same:
            self.detach().copy_(values.detach())

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        if requires_grad:
            warn_of_no_gradient()
        return self

    data = property(Tensor.detach, assign)
    requires_grad = property(lambda self: False, requires_grad_)

    # These would read its memory, and it has none.

    def tolist(self) -> Any:
        return self.dequantize().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.dequantize().numpy(force=force)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.dequantize()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.dequantize().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Values of {title(self.weight.format)}:\n{self.dequantize()}"


def _follow(path: Path, x: Tensor) -> Tensor:
    for step in path:
        x = step(x)
    return x
