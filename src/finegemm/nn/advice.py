"""Warnings for a converted model that would silently do less than its user expects."""

import warnings
import weakref
from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch.nn import Module

from finegemm.nn.fused import FUSED
from finegemm.nn.layer import Layer
from finegemm.nn.obstacles import ADAPTER, ASKED, holds_adapters, is_experts

MUCH = 0.2  # of the values in a model's matrices


def _left_alone(model: Module) -> Iterator[tuple[str, str, int]]:
    """Each module with float matrices, its reason, and their size. Embeddings do not count."""
    reasons = vars(model)["_finegemm_skipped"]
    embeddings = (x for x in model.modules() if isinstance(x, torch.nn.Embedding | torch.nn.EmbeddingBag))
    seen = {id(weight) for module in embeddings for weight in module.parameters()}
    for name, module in model.named_modules():
        matrices = [x for x in module.parameters(recurse=False) if x.ndim > 1 and id(x) not in seen]
        seen.update(map(id, matrices))
        reason = reasons.get(name, f"it is a {type(module).__name__}, which has no layer in finegemm")
        if matrices and not isinstance(module, Layer):
            yield name, reason, sum(x.numel() for x in matrices)


def _warn_of_coverage(model: Module) -> None:
    groups: dict[str, list[tuple[int, str]]] = {}
    for name, reason, size in _left_alone(model):
        groups.setdefault(reason, []).append((size, name or "the model"))
    sizes = {reason: sum(size for size, _ in group) for reason, group in groups.items()}
    layers = (x for x in model.modules() if isinstance(x, Layer))
    total = sum(sizes.values()) + sum(prod(x._shape(name)) for x in layers for name in x._MATRICES)
    sizes = {reason: size for reason, size in sizes.items() if reason not in (ASKED, ADAPTER)}  # the user's choice
    if sum(sizes.values()) > MUCH * total:
        lines = [
            f"\n  {sizes[reason] / total:.0%} in {len(groups[reason])} such as {max(groups[reason])[1]}: {reason}"
            for reason in sorted(sizes, key=sizes.__getitem__, reverse=True)[:4]
        ]
        share = sum(sizes.values()) / total
        warnings.warn(
            f"finegemm: {share:.0%} of the model's matrices stayed as they were:{''.join(lines)}", stacklevel=4
        )


def _frozen(model: Module) -> dict[str, Layer]:
    return {name: x for name, x in model.named_modules() if isinstance(x, Layer) and not x.trainable}


class _Watch:
    """One of the model's layers calls it from `train`, which trainers call first, and peft after loading an adapter."""

    has_had_gradient = False

    def __init__(self, model: Module) -> None:
        self.model, self.given = weakref.ref(model), set[str]()
        self.own = {name for name, _ in model.named_parameters()}  # any later ones are adapters

    def __call__(self, training: bool) -> None:
        for message in () if (model := self.model()) is None else self._messages(model, training):
            if message not in self.given:
                self.given.add(message)
                warnings.warn(f"finegemm: {message}", stacklevel=2)

    def at_first_gradient(self, _: torch.Tensor) -> None:
        if not self.has_had_gradient:
            self.has_had_gradient = True
            self(True)

    def _messages(self, model: Module, training: bool) -> Iterator[str]:
        frozen = _frozen(model)
        if not any(map(holds_adapters, model.modules())):
            learning = (name for name, x in model.named_parameters() if x.requires_grad)
            if training and frozen and not self.own.isdisjoint(learning):
                yield (
                    f"the model is being trained, but {len(frozen)} of its layers are frozen, and only the rest, such "
                    "as norms and embeddings, will learn. Pass training=True to convert or load, or add adapters"
                )
            return
        if training and (copies := [name for name in frozen if ".modules_to_save." in name]):
            name = copies[0].partition(".modules_to_save.")[0]
            yield f"peft is to train {name}, but it is frozen and will not learn. Name it in `skip`"
        configs: dict[str, Any] = getattr(model, "peft_config", {})
        targets = [f".{x}" for config in configs.values() for x in getattr(config, "target_parameters", None) or ()]
        floats = [f".{name}.{key}" for name, x in frozen.items() for key in (FUSED if is_experts(x) else ["weight"])]
        if missed := [name for name in floats if name.endswith(tuple(targets))]:
            yield (
                f"the adapter targets parameters such as {missed[0][1:]}, but those are quantised, so that part of it "
                "has no effect. To adapt them, name them in `skip`, or pass training=True"
            )


def advise(model: Module, coverage: bool = True) -> None:
    """Warns now if much stayed as it was, and later if its frozen layers are expected to learn."""
    if coverage:
        _warn_of_coverage(model)
    layers = list(_frozen(model).values())
    if layers and not any(layer._watch for layer in layers):
        layers[0]._watch = watch = _Watch(model)
        # A loop need not call `train`. The last parameter is the first to get its gradient.
        for parameter in [x for x in model.parameters() if x.requires_grad and type(x) is torch.nn.Parameter][-1:]:
            parameter.register_post_accumulate_grad_hook(watch.at_first_gradient)
