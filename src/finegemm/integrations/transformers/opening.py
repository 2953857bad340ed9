"""What `load` adds to `from_pretrained`: it finds the class, keeps code from running, and refuses what is missing."""

import copy
import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES
from transformers.utils import logging

from finegemm.checkpoints import shards
from finegemm.checkpoints.folder import HUB_OPTIONS, Folder
from finegemm.integrations.transformers.quantizer import QuantizationConfig

# transformers would fetch and run, or unpickle, what these entries of a config name.
_NAMING_CODE = re.compile("auto_map|configuration_files|custom_pipelines|transformers_weights|.*_implementation.*")
_NOT_FOR_THE_CONFIG = "dtype", "attn_implementation", "force_download", "proxies"  # whose reader would use them up


@contextmanager
def progress_bars(are_wanted: bool) -> Iterator[None]:
    """transformers' own, which it would also write into a log file."""
    if are_wanted and sys.stderr and sys.stderr.isatty():
        yield
        return
    before = logging.set_tqdm_hook(lambda bar, given, options: bar(*given, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(before)


def _without_code(section: Any) -> Any:
    if not isinstance(section, dict):
        return section
    return {key: _without_code(value) for key, value in section.items() if not _NAMING_CODE.fullmatch(key)}


def _class_of(config: dict[str, Any]) -> Any:
    if not isinstance(names := config.get("architectures") or [], list):
        raise ValueError(f"architectures is {names!r}; expected a list of class names")
    kind = str(config.get("model_type"))
    for name in *names, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind), MODEL_MAPPING_NAMES.get(kind):
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    raise ValueError(f"transformers has no model of type {kind!r}, and a checkpoint's own code is never run")


@contextmanager
def _blaming(source: object, file: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers' checks raise all kinds
        cause = f"the value {error} is unknown" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ValueError(f"{source}: {file}: {cause}") from error


def _class_and_keywords(folder: Folder, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """With the two configs among the keywords."""
    if (content := folder.json("config.json")) is None:
        raise FileNotFoundError(f"{folder.source} has no config.json")
    with _blaming(folder.source, "config.json"):
        model_class = _class_of(content)
        if (
            str(content.get("model_type")) not in transformers.CONFIG_MAPPING
        ):  # as Kimi-K2's; conversions go by the type
            content["model_type"] = model_class.config_class.model_type
        if "config" not in keywords:
            own = {key: keywords.pop(key) for key in _NOT_FOR_THE_CONFIG if key in keywords}
            with tempfile.TemporaryDirectory() as place:  # transformers decodes only what it reads from a file
                Path(place, "config.json").write_text(json.dumps(_without_code(content)), encoding="utf-8")
                config, keywords = model_class.config_class.from_pretrained(
                    place, return_unused_kwargs=True, **keywords
                )
            keywords |= own | {"config": config}
    if "generation_config" not in keywords and (content := folder.json("generation_config.json")):
        with _blaming(folder.source, "generation_config.json"):
            keywords["generation_config"] = model_class.generation_config_class.from_dict(content)
    return model_class, keywords


def from_pretrained(source: str | os.PathLike[str], ours: QuantizationConfig, device: Any, **keywords: Any) -> Any:
    for key in "quantization_config", "trust_remote_code", "gguf_file":
        if keywords.pop(key, None):
            raise TypeError(f"load takes no {key}; call the model's from_pretrained with a finegemm.QuantizationConfig")
    is_placed = any(keywords.get(key) is not None for key in ("device_map", "tp_plan", "distributed_config"))
    if is_placed and device is not None:
        raise ValueError("device is given together with a device_map or a parallel plan; expected one of them")
    if not is_placed:  # with its index, since each thread has a current GPU of its own
        wanted = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        ours._device = torch.empty(0, device=wanted).device
    ours._is_strict = not keywords.get("ignore_mismatched_sizes")

    folder = Folder(source, **{key: keywords.pop(key) for key in HUB_OPTIONS if key in keywords})
    model_class, keywords = _class_and_keywords(folder, keywords)
    single, index = shards.file_names(keywords.get("variant"))
    if folder.path or not folder.find(index):  # from the hub, transformers fetches shards side by side
        shards.entries_of(folder, keywords.get("variant"))
    wants_report = keywords.pop("output_loading_info", False)
    keywords = {"use_kernels": False} | keywords | folder.options
    keywords |= {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
    try:
        model, report = model_class.from_pretrained(os.path.expanduser(source), quantization_config=ours, **keywords)
    except Exception:
        # Only now, since it takes a while: was it the config or the index that transformers could not use?
        with _blaming(source, f"config.json: {model_class.__name__} cannot be made from it"), torch.device("meta"):
            vars(config := copy.deepcopy(keywords["config"])).pop("quantization_config", None)
            model_class._from_config(config)
        if folder.path and not folder.find(single):
            with _blaming(source, index):
                transformers.utils.hub.get_checkpoint_shard_files(str(folder.path), str(folder.find(index)))
        raise
    if missing := sorted(report["missing_keys"]):
        more = f", nor {len(missing) - 1} more" * (len(missing) > 1)
        raise ValueError(f"{source}: no safetensors file has {missing[0]}{more}")
    return (model, report) if wants_report else model
