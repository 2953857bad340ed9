"""`load`."""

import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from finegemm.base.formats import fp8
from finegemm.checkpoints import matching, models, shards
from finegemm.checkpoints.folder import Folder, need
from finegemm.checkpoints.matching import Source
from finegemm.checkpoints.scheme import scheme_of
from finegemm.nn import conversion
from finegemm.nn.layer import Layer
from finegemm.nn.pretrained import section_for
from finegemm.nn.weight import Weight
from finegemm.ops.checks import RESULT_TYPES, check_switch


def load(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    training: bool = False,
    skip: conversion.Skip = (),
    progress: bool = True,
) -> Any:
    """A transformers model whose linear layers and experts are finegemm's.

    A block-FP8 checkpoint keeps its weights as they are. An ordinary one is quantised tensor by tensor, as `convert`
    would.

    Args:
        source: a folder, or a model's name on the Hugging Face hub.
        device: the default is the GPU, if there is one.
        dtype: of all that is not FP8; the default is the checkpoint's.
        training: as for `convert`. FP8 weights are then widened to masters.
        skip: as for `convert`. FP8 weights of skipped layers are widened.
        progress: show a bar on a terminal.
    """
    if dtype is not None and dtype not in RESULT_TYPES:
        raise TypeError(f"dtype is {dtype!r}; expected torch.bfloat16, torch.float16 or torch.float32")
    check_switch("training", training)
    place = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    folder = Folder(source)
    if (config := folder.json("config.json")) is None:
        raise FileNotFoundError(f"{source} has no config.json")
    try:
        scheme = scheme_of(config)
        model = models.skeleton(config, dtype)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source}: config.json: {error}") from error
    if generation := folder.json("generation_config.json"):
        try:
            model.generation_config = need("transformers").GenerationConfig.from_dict(generation)
        except Exception as error:  # transformers' checks raise all kinds
            raise ValueError(f"{source}: generation_config.json: {error}") from error

    sources = matching.sources_for(model, shards.entries_of(folder), scheme, source)
    format = fp8(power_of_two=bool(scheme and scheme.power_of_two))
    reasons = conversion.reasons_to_skip(model, skip, training, format)
    for name, module in model.named_modules(remove_duplicate=False):
        if conversion.is_experts(module) and not conversion.has_plain_layout(module):
            reasons[name] = reasons[name] or "load cannot quantise experts in its layout; convert the loaded model"
    for name in reasons.keys() - matching.layers_in_fp8(sources) if scheme else ():
        reasons[name] = reasons[name] or "the checkpoint has it unquantised"
    conversion.swap(model, reasons, lambda module: conversion.replacement(module, training, format))
    _allocate(model, place)

    _fill(models.weights_of(model), sources, progress)
    if not training and any(isinstance(module, Layer) for module in model.modules()):
        model.config.quantization_config = section_for(list(conversion.skipped(model)), format.power_of_two)
    model.config.name_or_path = str(source)
    return model.train(training)


def _allocate(model: Module, device: torch.device) -> None:
    """As to_empty, but tied parameters stay tied, and real buffers keep their values."""
    made: dict[Tensor, Any] = {}
    for module in model.modules():
        for tensors in module._parameters, module._buffers:
            for name, old in tensors.items():
                if old is not None and old not in made:
                    new = torch.empty_like(old, device=device) if old.is_meta else old.to(device)
                    made[old] = Parameter(new, old.requires_grad) if isinstance(old, Parameter) else new
                tensors[name] = None if old is None else made[old]


def _fill(targets: dict[str, Weight], sources: dict[str, Source], progress: bool) -> None:
    from rich.console import Console  # here, to keep importing finegemm quick
    from rich.progress import track

    console, filled = Console(stderr=True), set()
    names = track(sources, "Loading", console=console, transient=True, disable=not (progress and console.is_terminal))
    for name, values in zip(names, _values(list(sources.values())), strict=True):
        target = targets[name]
        if id(target.data) not in filled:
            target.fill(values)
        elif not torch.equal(target.data, values.data.to(target.data)):
            raise ValueError(f"{sources[name].data} differs from the tensor that config.json ties it to")
        filled.add(id(target.data))


def _values(sources: list[Source]) -> Iterator[Weight]:
    # Scales are small, and may lie in another file than their data.
    entries = sorted((source.scales for source in sources if source.scales), key=lambda entry: entry.file)
    scales = {}
    for entry, values in zip(entries, shards.read(entries), strict=True):
        scales[entry.name] = widened = values.to(torch.float32, copy=True)
        if not (widened.isfinite() & (widened >= 0)).all():
            raise ValueError(f"{entry} has values that are negative, infinite or NaN")
    for source, data in zip(sources, shards.read(source.data for source in sources), strict=True):
        yield Weight(data, scales[source.scales.name] if source.scales else None)
