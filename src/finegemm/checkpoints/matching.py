"""Finds each of a model's tensors in a checkpoint, and refuses whatever does not fit."""

import re
import warnings
from typing import Any, NamedTuple

from finegemm.base.formats import E4M3
from finegemm.checkpoints import models
from finegemm.checkpoints.scheme import Scheme
from finegemm.checkpoints.shards import Entry
from finegemm.nn.fused import FUSED, single_matrices
from finegemm.nn.weight import Weight

# Buffers that older versions of transformers saved.
_LEFTOVERS = r"rotary_emb\.inv_freq$", r"attn\.masked_bias$", r"position_ids$"


class Source(NamedTuple):
    data: Entry
    scales: Entry | None


def _renamed(entries: dict[str, Entry], model: Any, wanted: dict[str, Weight]) -> dict[str, Entry]:
    named: dict[str, Entry] = {}
    for key, entry in entries.items():
        name = models.from_published(key)
        prefix, _, last = name.rpartition(".")
        if last in FUSED and entry.outline.ndim == 3 and name not in wanted:
            for single, index in single_matrices(last, entry.outline.shape):
                named[f"{prefix}.{single}"] = entry._replace(outline=entry.outline[index], part=index)
        else:
            named[name] = entry
    base = f"{model.base_model_prefix}."
    if model.base_model is model or any(name.startswith(base) for name in named):
        return named
    return {name if name in wanted else base + name: entry for name, entry in named.items()}  # saved without its head


def sources_for(model: Any, entries: dict[str, Entry], scheme: Scheme | None, checkpoint: object) -> dict[str, Source]:
    """By the names of models.weights_of, file by file."""
    wanted = models.weights_of(model)
    named, sources = _renamed(entries, model, wanted), {}
    for name in sorted(filter(named.__contains__, wanted), key=lambda name: named[name].file):
        sources[name] = Source(named.pop(name), named.pop(name + scheme.scale_suffix, None) if scheme else None)

    ignored = re.compile("|".join((*_LEFTOVERS, *(model._keys_to_ignore_on_load_unexpected or ()))))
    unused = {name: entry for name, entry in named.items() if not ignored.search(name)}
    layers = {name.rpartition(".")[0] for name in sources}
    for name, entry in unused.items():
        layer, _, last = name.rpartition(".")
        if layer in layers and re.search("scale|zero", last):
            raise ValueError(
                f"{entry} belongs to a quantisation that config.json does not name, or that is unsupported"
            )
    if unused:
        example = next(iter(unused.values()))
        warnings.warn(f"finegemm: the model has no use for {len(unused)} tensors, such as {example}", stacklevel=3)
    _check(wanted, sources, checkpoint)
    return sources


def layers_in_fp8(sources: dict[str, Source]) -> set[str]:
    """The names of the linear layers and experts all of whose matrices are."""
    found: dict[str, bool] = {}
    for name, source in sources.items():
        if name.endswith(".weight"):
            for layer in name.removesuffix(".weight"), re.sub(r"\.\d+\.\w+\.weight$", "", name):
                found[layer] = found.get(layer, True) and source.data.outline.dtype == E4M3
    return {layer for layer, in_fp8 in found.items() if in_fp8}


def _check(targets: dict[str, Weight], sources: dict[str, Source], checkpoint: object) -> None:
    served = {id(targets[name].data) for name in sources}  # tied tensors need only one
    for name, weight in targets.items():
        if id(weight.data) not in served:
            raise ValueError(f"{checkpoint}: no safetensors file has {name}")
    for name, (data, scales) in sources.items():
        target = targets[name].data
        if not target.is_floating_point() and (data.outline.shape, data.outline.dtype) == (target.shape, target.dtype):
            continue
        if target.ndim < 2 and scales:
            raise ValueError(f"{data} has scales, but is no matrix")
        if fault := Weight(data.outline, scales.outline if scales else None).misfit(target.shape):
            raise ValueError(f"{data} {fault}" + (f" ({scales})" if scales else ""))
