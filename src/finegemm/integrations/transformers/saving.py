"""Writes a model with our layers as a standard checkpoint."""

import copy
import os
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from huggingface_hub.serialization._base import parse_size_to_int
from transformers.dynamic_module_utils import custom_object_save

from finegemm.base.formats import dtype_name
from finegemm.checkpoints import atomic, shards
from finegemm.integrations.transformers import companions
from finegemm.integrations.transformers.form import Form
from finegemm.integrations.transformers.writer import State, Writer
from finegemm.nn.obstacles import holds_adapters
from finegemm.nn.sharding import is_dtensor

SHARD_BYTES = 4 * 10**9


def _write(form: Form, folder: Path, state: State, shard_bytes: int | None, variant: str | None) -> list[str]:
    """Returns the names of its files."""
    model, writer = form.model, Writer(form, state)
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__.removeprefix("FSDP")], dtype_name(model.dtype)
    for holder in config, config.get_text_config(decoder=True):
        vars(holder).pop("quantization_config", None)
    unused = companions.unused_tensors(model, writer.float_keys, config)
    if section := form.section(unused):
        config.quantization_config = section
    form.warn()

    of_the_source = vars(model).get(companions.RECORD, {}).get("shard_bytes")
    shard_bytes = shard_bytes or min(of_the_source or SHARD_BYTES, SHARD_BYTES)  # one is held in memory
    single, index = shards.file_names(variant)
    stem = re.escape(single.removesuffix(".safetensors"))
    ours = re.compile(rf"(generation_|hf_quant_)?config\.json|{stem}(-\d+-of-\d+)?\.safetensors|{re.escape(index)}")
    with atomic.replacing(folder, lambda name: bool(ours.fullmatch(name))) as new:
        try:
            if model.is_remote_code():
                custom_object_save(model, new, config=config)
            config.save_pretrained(new)
            if model.can_generate():
                model.generation_config.to_json_file(new / "generation_config.json", keys_to_pop=["compile_config"])
            shards.write(new, writer.tensors(unused), shard_bytes, variant)
            companions.bring_tokenizer(model, new, folder.expanduser())
        except OSError as error:
            raise OSError(f"{folder}: {error}; the folder is as it was") from error
        return sorted(os.listdir(new))


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    if any(map(holds_adapters, model.modules())):
        raise ValueError("the model has adapters; merge them first, or save them alone with save_pretrained")
    _write(Form(model, with_masters=True), Path(folder), model.state_dict(), None, None)


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: State | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str | None = None,
    variant: str | None = None,
    token: str | bool | None = None,
    save_peft_format: bool = True,
    save_original_format: bool = True,
    distributed_checkpoint: bool = False,
    **keywords: Any,
) -> None:
    """In place of transformers' own. Masters are saved as they are."""
    is_writer = model.should_save_on_this_rank(is_main_process)
    parallel = getattr(model.config, "distributed_config", None)
    state = model.state_dict() if state_dict is None else state_dict
    # gloo refuses FP8.
    dtypes = {key: x.dtype for key, x in state.items() if is_dtensor(x) and x.itemsize == 1}
    state = {key: x.view(torch.uint8) if key in dtypes else x for key, x in state.items()}
    state = model.gather_sharded_state_dict_for_save(model, state, parallel, save_on_this_rank=is_writer)
    state = {key: x.view(dtypes[key]) if key in dtypes else x for key, x in state.items()}
    if is_writer:
        size = parse_size_to_int(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
        form = Form(model, False, None if save_original_format else [])
        written = _write(form, Path(save_directory), state, size, variant)
    if is_writer and push_to_hub:
        hub, name = HfApi(token=token), keywords.pop("repo_id", Path(save_directory).name)
        upload = {key: keywords.pop(key) for key in ("commit_message", "create_pr") if key in keywords}
        hub.upload_folder(
            repo_id=hub.create_repo(name, exist_ok=True, **keywords).repo_id,
            folder_path=Path(save_directory),
            allow_patterns=written,
            **upload,
        )
    model.barrier_after_gathered_checkpoint_save(parallel)
