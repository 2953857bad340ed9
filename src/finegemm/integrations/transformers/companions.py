"""What a saved checkpoint takes along from the model's source: the tensors that it does not use, and the tokenizer."""

import re
import shutil
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from transformers.conversion_mapping import get_model_conversion_mapping

from finegemm.checkpoints import shards
from finegemm.checkpoints.folder import Folder, commit_of
from finegemm.checkpoints.packings import NEEDLESS, Stored, stored_in
from finegemm.checkpoints.scheme import scheme_of
from finegemm.integrations.transformers.matching import Matching
from finegemm.integrations.transformers.routing import Group, groups_of

RECORD = "_finegemm_source"  # a plain dict, since pickles of the model hold it
_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt"
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)
_EXTRA_LAYERS = re.compile("nextn|mtp")  # for multi-token prediction, in the names of tensors and settings


def _worth_keeping(groups: Iterable[Group], unused: list[Stored]) -> list[str]:
    """Not those beside a matrix that the model uses, which may be saved in another form."""
    used = {source.name.removesuffix(".weight") for group in groups for source in group.sources}
    return [x.name for x in unused if x.name.rpartition(".")[0] not in used and not NEEDLESS.search(x.name)]


def remember(model: Any, files: list[Path], matching: Matching) -> None:
    """Of a model that was just loaded."""
    file, is_local = files[0], Path(model.name_or_path).is_dir()
    origin = {"source": str(file.parent)} if is_local else {"source": model.name_or_path, "revision": commit_of(file)}
    vars(model)[RECORD] = {
        "origin": origin,
        "folder": str(file.parent),
        "unused": _worth_keeping(matching.results, matching.unused),
        "shard_bytes": max(x.stat().st_size for x in files) if len(files) > 1 else None,
        "is_quantized": any(group.is_quantized for group in matching.results),
    }


def _layers(config: dict[str, Any]) -> Any:
    return (config.get("text_config") or config).get("num_hidden_layers")


def _unused_in(folder: Folder, model: Any, state: dict[str, Any], names: list[str] | None) -> list[Stored]:
    """None of them, if the model is now another one: with another head, or fewer layers."""
    config = folder.json("config.json") or {}
    has_its_class = type(model).__name__ in (config.get("architectures") or ())
    if not has_its_class or _layers(config) not in (None, _layers(model.config.to_dict())):
        return []
    section = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    section = section or (folder.path and folder.json("hf_quant_config.json"))
    stored = stored_in(shards.entries_of(folder), scheme_of(section, config) if section else None)
    if names is None:
        groups, unused = groups_of(stored, model, state, get_model_conversion_mapping(model))
        has_key_mapping = 2 * len(unused) > len(stored)
        names = [] if has_key_mapping else _worth_keeping(groups.values(), unused)
    return [stored[name] for name in names]


def _withdraw_extra_layers(config: Any) -> bool:
    """Whether it claimed any."""
    holders = config, config.get_text_config()
    counts = [(x, key) for x in holders for key in vars(x) if _EXTRA_LAYERS.search(key) and "num_" in key]
    claims = [(x, key) for x, key in counts if key.endswith(("layers", "modules")) and getattr(x, key)]
    for holder, key in claims:
        setattr(holder, key, 0)
    return bool(claims)


def unused_tensors(model: Any, state: dict[str, Any], config: Any) -> list[Stored]:
    """If they are out of reach, it warns, and makes the config say so. `state` has the float model's keys."""
    record = vars(model).get(RECORD)
    if (record and not record["unused"]) or not model.name_or_path:
        return []
    try:
        folder = Folder(record["folder"]) if record else Folder(model.name_or_path, local_files_only=True)
        return _unused_in(folder, model, state, record and record["unused"])
    except (OSError, ValueError, KeyError) as error:
        has_withdrawn = not any(map(_EXTRA_LAYERS.search, state)) and _withdraw_extra_layers(config)
        if record or has_withdrawn:
            what = f"{record['unused'][0]} and the like" if record else "the multi-token-prediction layers"
            _warn(f"{what}, which the model does not hold, are left out, since its source is out of reach ({error})")
        return []


def _warn(text: str) -> None:
    warnings.warn(f"finegemm: {text}", stacklevel=2)


def tokenizer_in(folder: Folder) -> Any:
    """None if it has none."""
    if not any(map(folder.find, _TOKENIZER_FILES)):
        return None
    return transformers.AutoTokenizer.from_pretrained(
        folder.path or folder.source, trust_remote_code=False, **folder.options
    )


def bring_tokenizer(model: Any, new: Path, folder: Path) -> None:
    """Into `new`, together with any processor's settings, unless `folder` has them already."""
    origin = vars(model).get(RECORD, {}).get("origin") or {"source": model.name_or_path, "local_files_only": True}
    try:
        source = Folder(**origin)
        source.find("config.json")
    except (OSError, ValueError):  # the model was made otherwise, or its folder is gone
        return
    if source.path and source.path.resolve() == folder.resolve():
        return
    try:
        for name in _PROCESSOR_FILES:
            if not (folder / name).exists() and (file := source.find(name)):
                shutil.copyfile(file, new / name)
        if (tokenizer := tokenizer_in(source)) is None:
            return
        if (present := tokenizer_in(Folder(folder))) is not None:
            if not tokenizer.get_vocab().items() <= present.get_vocab().items():
                _warn(f"{folder} keeps its own tokenizer, which is not that of {source.source}")
            return
    except Exception as error:  # transformers' tokenizers raise all kinds
        _warn(f"the tokenizer of {source.source} did not come along: {' '.join(str(error).split())}")
        return
    tokenizer.save_pretrained(new)
    for templates in [path for path in new.iterdir() if path.is_dir()]:  # only files can change in one step
        shutil.copytree(templates, folder / templates.name, dirs_exist_ok=True)
        shutil.rmtree(templates)
