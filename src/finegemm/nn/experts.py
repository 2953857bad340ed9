"""`Experts`."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from finegemm import reference
from finegemm.base.formats import fp8
from finegemm.base.groups import sorted_by_group, spans
from finegemm.base.operand import outlines
from finegemm.base.tracing import check_memory, is_wrapper
from finegemm.base.vouching import vouching_for
from finegemm.nn.fused import BIASES, FUSED, FUSED_BIASES, PROJECTIONS, unfused
from finegemm.nn.layer import Layer
from finegemm.nn.sharding import Sharding
from finegemm.nn.state import entries_of
from finegemm.nn.weight import Weight, format_for_layers
from finegemm.ops import moe, training
from finegemm.ops.checks import FLOATS, check_shape, check_sizes, check_traceable
from finegemm.ops.grouped_checks import check_activation, check_moe, check_swiglu_limit
from finegemm.ops.grouped_mm import grouped_mm


class Experts(Layer):
    """The experts of a Mixture-of-Experts layer, each down(activation(gate(x), up(x))).

    Args:
        num_experts, hidden_size, intermediate_size: the sizes.
        device, dtype: as for torch.nn.Linear.
        trainable: keep the float masters `gate_up_proj` and `down_proj`, and give them gradients, with all products in
            FP8. Otherwise the layer holds only quantised weights and their scales.
        swiglu_limit, activation: as for `finegemm.moe`. Training needs "swiglu".
        bias: a frozen layer has `gate_proj_bias`, `up_proj_bias` and `down_proj_bias`, with a row for each expert.
        format, block: of frozen weights, as for `finegemm.Quantized`.
        recipe: as for `finegemm.nn.Linear`.
    """

    gate_up_proj: Tensor
    down_proj: Tensor
    _MATRICES, _MASTERS = PROJECTIONS, FUSED
    interleaved = False  # like `transposed`, of the fused experts that it replaced, whose states it takes
    _signs_of_sharding: tuple[Any, ...] = ()
    _takes_copies = False  # as Llama 4's

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        trainable: bool = True,
        swiglu_limit: float | None = None,
        activation: str | Callable[[Tensor, Tensor], Tensor] = "swiglu",
        bias: bool = False,
        format: str = "fp8",
        block: tuple[int | None, int | None] | None = None,
        recipe: str = training.DEFAULT_RECIPE,
    ) -> None:
        super().__init__(trainable, format_for_layers(format, block, trainable), dtype or torch.get_default_dtype())
        check_swiglu_limit(swiglu_limit)
        check_activation(activation)
        if trainable and (bias or activation != "swiglu"):
            found = "bias is True" if bias else f"activation is {activation!r}"
            raise ValueError(f"{found}, but training needs SwiGLU without biases; pass trainable=False")
        for name, size in ("hidden_size", hidden_size), ("intermediate_size", intermediate_size):
            if misfit := self._format.misfit((1, size)):
                raise ValueError(f"{name} is {size}, but {misfit}")
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.swiglu_limit, self.activation, self.has_bias, self.recipe = swiglu_limit, activation, bias, recipe
        one = torch.empty((), device=device, dtype=dtype)
        if trainable:
            self.gate_up_proj = torch.nn.Parameter(one.new_empty(num_experts, 2 * intermediate_size, hidden_size))
            self.down_proj = torch.nn.Parameter(one.new_empty(self._shape("down_proj")))
        else:
            self._hold({name: Weight.blank(one.expand(self._shape(name)), self._format) for name in PROJECTIONS})
        for name, bias_name in zip(PROJECTIONS, BIASES, strict=True) if bias else ():
            self.register_parameter(bias_name, torch.nn.Parameter(one.new_empty(self._shape(name)[:2]), False))
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state if "has_bias" in state else state | {"activation": "swiglu", "has_bias": False})

    def reset_parameters(self) -> None:
        """Each matrix as torch.nn.Linear's. Biases are zero."""
        if self.trainable:
            for weight in self.parameters():
                torch.nn.init.uniform_(weight, -(bound := max(weight.shape[2], 1) ** -0.5), bound)
            return
        for bias in self.parameters(recurse=False):
            torch.nn.init.zeros_(bias)
        for target in () if self._is_meta else self.weights().values():
            target.draw(max(target.shape[1], 1) ** -0.5)

    def _shape(self, name: str) -> tuple[int, ...]:
        """Of the whole stack. Under expert parallelism, `num_experts` counts only this rank's."""
        if name in self._shardings:
            return self._shardings[name].shape
        sides = self.intermediate_size, self.hidden_size
        return self.num_experts, *(sides[::-1] if name == "down_proj" else sides)

    def _shard(self, name: str, sharding: Sharding) -> None:
        super()._shard(name, sharding)
        self._signs_of_sharding = (sharding.joined(torch.empty(0, 0, 0), (0, 0, 0)),)

    def parameters(self, recurse: bool = True) -> Iterator[torch.nn.Parameter]:
        """transformers 5.17 adds up the ranks' results only if it finds a DTensor here. A model does not ask this."""
        return chain(super().parameters(recurse), self._signs_of_sharding)

    def _masters(self) -> dict[str, Tensor]:
        return {name: x for key in FUSED for name, x in unfused(key, getattr(self, key), False, False).items()}

    def weights(self) -> dict[str, Weight]:
        stacks = self._all_held()
        return {f"{i}.{name}.weight": x.select(i) for i in range(self.num_experts) for name, x in stacks.items()}

    def _biases(self) -> tuple[Any, ...]:
        if not self.has_bias:
            return None, None, None
        own = self._parameters
        return own["gate_proj_bias"], own["up_proj_bias"], own["down_proj_bias"]

    def _writes_single_matrices(self, prefix: str) -> bool:
        """Inside a model, its keys must be the paths of attributes, as other libraries assume. Shards stay stacks."""
        is_whole = not (self.is_open or any(map(is_wrapper, self.parameters(recurse=False))))
        return is_whole and not prefix

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        if not self._writes_single_matrices(prefix):
            return super()._save_to_state_dict(destination, prefix, keep_vars)
        for key, weight in self.weights().items():
            destination.update({key + end: x if keep_vars else x.detach() for end, x in entries_of(weight).items()})
        for name, biases in zip(PROJECTIONS, self._biases(), strict=True) if self.has_bias else ():
            destination.update({f"{i}.{name}.bias": bias for i, bias in enumerate(biases.detach())})

    def _in_own_form(self, state: dict[str, Tensor], prefix: str) -> None:
        for key in (*FUSED, *FUSED_BIASES[: self.has_bias]):
            fused = state.get(prefix + key)
            if fused is not None and fused.ndim == 2 + (key in FUSED) and fused.dtype in FLOATS:
                parts = unfused(key, state.pop(prefix + key), self.transposed, self.interleaved)
                state.update({prefix + name: x for name, x in parts.items()})
        for name, bias_name in zip(PROJECTIONS, BIASES, strict=True) if self.has_bias else ():
            keys = [f"{prefix}{i}.{name}.bias" for i in range(self.num_experts)]
            if all(key in state for key in keys) and len({state[key].shape for key in keys}) == 1:
                state[prefix + bias_name] = torch.stack([state.pop(key) for key in keys])

    def _targets(self, keys: list[str], prefix: str) -> dict[str, Weight]:
        are_single = any(key[:1].isdigit() for key in keys) if keys else self._writes_single_matrices(prefix)
        return self.weights() if are_single and not self._shardings else self._all_held()

    def forward(
        self,
        x: Tensor,
        expert_ids: Tensor | None = None,
        expert_weights: Tensor | None = None,
        *,
        offs: Tensor | None = None,
    ) -> Tensor:
        """For x [T, hidden_size]: as `finegemm.moe`; or with `offs`, each row through its expert, as `grouped_mm`."""
        dtype = self._result_type(x)
        if offs is not None or x.ndim != 2 or x.shape[1] != self.hidden_size:  # else `moe` checks the rest
            check_shape("x", x, (None, self.hidden_size), "the weights", self._data)
        if expert_ids is None and expert_weights is None:
            if offs is not None:
                check_sizes(offs, None, "x", x)
                check_shape("offs", offs, (self.num_experts,), "the weights", self._data)
                return self._sorted(x, offs, dtype)
            if self._takes_copies:  # those of a token that is not routed to the expert are zero, as is their result
                owners = torch.arange(self.num_experts, device=x.device).repeat_interleave(len(x) // self.num_experts)
                expert_ids, expert_weights = torch.where(x.any(1), owners, -1)[:, None], x.new_ones(len(x), 1)
        if offs is not None or expert_ids is None or expert_weights is None:
            raise ValueError("expected expert_ids and expert_weights, or else offs for rows that are sorted by expert")
        if not (self.trainable or self._is_permuted):
            gate, up, down = self._quantized("gate_proj"), self._quantized("up_proj"), self._quantized("down_proj")
            x, biases = self._operand(x, dtype), self._biases()
            arguments = x, expert_ids, expert_weights, None, gate, up, down, None, *biases, None
            choices = dtype, None, self.activation, self.swiglu_limit
            return vouching_for((self._buffers,), moe.operation, arguments, choices, {})

        if self.trainable:
            matrices: tuple[Any, ...] = self.gate_up_proj, None, None, self.down_proj
            check_traceable(gate_up=matrices[0], down=matrices[3])
        else:
            matrices = None, *map(self._quantized, PROJECTIONS)
        values = self._operand(x, dtype), expert_ids, expert_weights, *matrices, *[None] * 5
        check_moe(*outlines(*values), dtype, fp8() if self.trainable else None, self.activation, self.swiglu_limit)
        check_traceable(x=x, expert_ids=expert_ids, expert_weights=expert_weights)
        check_memory(x=x, expert_ids=expert_ids, expert_weights=expert_weights)
        slot_of_row, ends = sorted_by_group(expert_ids.flatten(), self.num_experts)
        row_of_slot = slot_of_row.argsort()
        rows = _Gather.apply(x, slot_of_row // max(expert_ids.shape[1], 1), row_of_slot.view(expert_ids.shape))
        results = _Gather.apply(self._sorted(rows, ends, dtype), row_of_slot, slot_of_row[:, None])
        factors = torch.where((expert_ids >= 0) & (expert_ids < self.num_experts), expert_weights, 0)
        return (results.unflatten(0, expert_ids.shape) * factors[..., None]).sum(1, dtype=torch.float32).to(dtype)

    def _sorted(self, x: Tensor, offs: Tensor, dtype: torch.dtype) -> Tensor:
        if self.trainable:
            weights = [self._trained(name) for name in FUSED]
            return training.mlp(x, weights, dtype, self.recipe, limit=self.swiglu_limit, offs=offs)
        x, biases = self._operand(x, dtype), dict(zip(PROJECTIONS, self._biases(), strict=True))

        def product(rows: Tensor, name: str, out_dtype: torch.dtype | None = None) -> Tensor:
            if self._is_permuted:  # each expert has its own order
                owners = spans(offs, len(rows)).group_of_rows().clamp(max=self.num_experts - 1)
                rows = rows.gather(1, self.get_buffer(name + "_permutation")[owners].long())
            multiply = partial(grouped_mm, offs=offs, bias=biases[name], out_dtype=out_dtype)
            return vouching_for((self._buffers,), multiply, rows, self._quantized(name, True))

        gates, ups = product(x, "gate_proj").float(), product(x, "up_proj").float()
        inner = self._operand(reference.activate(gates, ups, self.activation, self.swiglu_limit), x.dtype)
        return product(inner, "down_proj", dtype)

    def extra_repr(self) -> str:
        options = "" if self.activation == "swiglu" else f", activation={self.activation!r}"
        options += ", bias=True" * self.has_bias
        return f"{self.num_experts}, {self.hidden_size}, {self.intermediate_size}, {super().extra_repr()}{options}"


class _Gather(torch.autograd.Function):
    """x[sources], where `places` says for each row of x where it goes. So its gradient needs no scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        copies = gradient.index_select(0, places.flatten())
        return copies if places.shape[1] == 1 else copies.unflatten(0, places.shape).sum(1), None, None
