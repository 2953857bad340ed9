"""Writes a model with our layers as a standard checkpoint, a layer at a time."""

import copy
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi
from huggingface_hub.serialization._base import parse_size_to_int
from torch import Tensor
from transformers.core_model_loading import dot_natural_key
from transformers.dynamic_module_utils import custom_object_save
from transformers.integrations.accelerate import load_offloaded_parameter
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import logging

from finegemm.base.formats import dtype_name
from finegemm.checkpoints import atomic, encodings, shards
from finegemm.checkpoints.encodings import CompressedTensors, Outline
from finegemm.checkpoints.packings import Stored
from finegemm.integrations.transformers import companions
from finegemm.integrations.transformers.naming import Naming, transforms_of
from finegemm.nn.conversion import is_candidate
from finegemm.nn.experts import Experts
from finegemm.nn.fused import BIASES, FUSED, FUSED_BIASES, PROJECTIONS, is_llama4, joined, unfused
from finegemm.nn.layer import Layer
from finegemm.nn.state import take
from finegemm.nn.weight import Weight, title

SHARD_BYTES = 4 * 10**9
State = dict[str, Tensor]


def _float_keys(layer: Layer) -> tuple[str, ...]:
    """Of the module that it replaced."""
    if isinstance(layer, Experts):
        return FUSED + FUSED_BIASES * layer.has_bias
    return ("weight",) if layer.bias is None else ("weight", "bias")


def _fused(layer: Experts, stacks: list[Tensor], keys: tuple[str, str]) -> State:
    return dict(zip(keys, (joined(stacks[0], stacks[1], layer.interleaved), stacks[2]), strict=True))


class Form:
    """Which of a model's layers stay quantised in its checkpoint, how, and under which names."""

    def __init__(self, model: Any, with_masters: bool, transforms: list[Any] | None = None) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        self.model, self.naming = model, Naming(model, transforms_of(model) if transforms is None else transforms)
        self.layers = {
            name: x for name, x in modules.items() if isinstance(x, Layer) and (with_masters or not x.trainable)
        }
        candidates = [name for name, module in modules.items() if is_candidate(module)]
        # Experts have no weight, but such a key shows what becomes of their name.
        self.module_names = {
            key.removesuffix(".weight"): name.removesuffix(".weight")
            for key, name in self.naming.sorted(f"{name}.weight" for name in candidates)[0].items()
        }
        self.matrix_names: dict[str, dict[str, str]] = {}
        outlines = {name: x for name, layer in self.layers.items() if (x := self._outline(name, layer))}
        self.encoding = encodings.best(outlines, model.config.model_type.startswith("deepseek_v4"))
        self.outlines = {name: x for name, x in outlines.items() if self.encoding.takes(x)}
        self.floats = [x for name in candidates if name not in self.outlines for x in self._names_of(name)]
        self.unrolled: set[str] = set()
        if isinstance(self.encoding, CompressedTensors):
            self.naming = self.naming.without_converters_of_weights()
            takes_copies = (name for name, x in modules.items() if is_llama4(x) or getattr(x, "_takes_copies", False))
            self.unrolled = {name for name in takes_copies if name not in self.outlines}
            self.floats += [rf"re:{re.escape(x)}\..*" for name in sorted(self.unrolled) for x in self._names_of(name)]

    def _names_of(self, name: str) -> list[str]:
        return list(dict.fromkeys((name, self.module_names.get(name, name))))

    def _outline(self, name: str, layer: Layer) -> Outline | None:
        """None if transformers reads it only as floats."""
        published, kind = self.module_names.get(name), "linear"
        names = {"weight": f"{published}.weight"} if published and not layer.transposed else None
        if isinstance(layer, Experts) and layer._takes_copies:
            keys = (f"{i}.{part}.weight" for i in range(layer.num_experts) for part in PROJECTIONS)
            kind, names = "unrolled", {key: f"{published}.{key}" for key in keys}
        elif isinstance(layer, Experts) and self.model.config.model_type == "gpt_oss":
            kind, names = "gpt-oss", {key: f"{published}.{key}" for key in _float_keys(layer)}
        elif isinstance(layer, Experts):
            kind, names = "experts", self.naming.single_experts(name, layer)
        if not names or layer._is_permuted:
            return None
        self.matrix_names[name] = names
        return Outline(layer._format, [layer._shape(x) for x in layer._MATRICES], kind, self._names_of(name))  # type: ignore[arg-type]

    def takes_unused(self, source: Stored) -> Outline | None:
        """A tensor of the model's source that is quantised like one of the layers stays so."""
        kind: Any = "experts" if re.search(r"experts\.\d+\.", source.name) else "linear"
        same = (x.format for x in self.outlines.values() if x.format == source.format)
        if (
            source.name.endswith(".weight")
            and len(source.shape) == 2
            and not source.has_order
            and (format := next(same, None))
        ):
            outline = Outline(format, [source.shape], "linear", [source.name.removesuffix(".weight")])
            return outline if self.encoding.takes(outline._replace(kind=kind)) else None
        return None

    def section(self, unused: list[Stored]) -> dict[str, Any] | None:
        outlines = {x.name: self.takes_unused(x) for x in unused if x.name.endswith(".weight") and len(x.shape) == 2}
        floats = [name.removesuffix(".weight") for name, outline in outlines.items() if not outline]
        return self.encoding.section([*self.outlines.values(), *filter(None, outlines.values())], self.floats + floats)

    def warn(self) -> None:
        if floats := [name for name in self.layers if name not in self.outlines]:
            _warn(
                f"{len(floats)} of {len(self.layers)} quantised layers are saved as floats, such as {floats[0]}, since "
                f"transformers has no way to read it in {title(self.layers[floats[0]]._format)}"
                + " beside the others"
                * bool(self.outlines)
            )
        if what := self.encoding.misread(list(self.outlines.values())):
            _warn(f"transformers misreads or refuses compressed-tensors' {what}; open it with finegemm")


def _warn(text: str) -> None:
    warnings.warn(f"finegemm: {text}", stacklevel=2)


def section_of(model: Any) -> dict[str, Any] | None:
    """The quantization_config that `save_pretrained` would write."""
    return Form(model, with_masters=False).section([])


class Writer:
    """Gives a state's tensors as the checkpoint has them."""

    def __init__(self, form: Form, state: State) -> None:
        self.form, self.model = form, form.model
        self.states: dict[str, State] = {}  # of the layers
        self.plain: State = {}
        for key, x in state.items():
            name, _, last = key.rpartition(".")
            if isinstance(x, Tensor) and (
                type(x) not in (Tensor, torch.nn.Parameter) or (x.is_meta and not hasattr(self.model, "hf_device_map"))
            ):
                raise ValueError(f"{key} is a {type(x).__name__} on {x.device}; gather the whole model first")
            if name in form.layers and last != "bias":
                self.states.setdefault(name, {})[last] = x
            elif key not in (self.model._keys_to_ignore_on_save or ()):
                self.plain[key] = x
        self.float_keys = dict.fromkeys(self.plain, True)
        self.float_keys |= {f"{name}.{key}": True for name in self.states for key in _float_keys(form.layers[name])}
        self.plain = remove_tied_weights_from_state_dict(self.plain, self.model)

    def _fetched(self, key: str, x: Tensor) -> Tensor:
        return load_offloaded_parameter(self.model, key) if x.is_meta else x.detach()

    def _weights(self, name: str) -> tuple[dict[str, Weight], State]:
        """A layer's matrices or stacks, quantised, and the rest of its state."""
        layer, state = (
            self.form.layers[name],
            {key: self._fetched(f"{name}.{key}", x) for key, x in self.states[name].items()},
        )
        layer._in_own_form(state, "")
        weights = {}
        for part in layer._MATRICES:
            if (weight := take(state, part, layer._shape(part), layer._format)) is None:
                raise ValueError(f"the state_dict has only a part of {name}")
            weights[part] = Weight.of(weight.data, layer._format) if weight.scales is None else weight
        return weights, state

    def _quantized(self, name: str) -> Iterator[tuple[str, Tensor]]:
        layer, names, entries = self.form.layers[name], self.form.matrix_names[name], self.form.encoding.entries
        weights, rest = self._weights(name)
        if not isinstance(layer, Experts):
            yield from entries(names["weight"], weights["weight"]).items()
        elif self.form.outlines[name].kind == "gpt-oss":
            data, scales = (
                _fused(layer, [getattr(weights[x], part) for x in PROJECTIONS], FUSED) for part in ("data", "scales")
            )
            for key in FUSED:
                yield from entries(names[key], Weight(data[key], scales[key], format=layer._format)).items()
            yield from ((names[key], x) for key, x in _fused(layer, [rest[x] for x in BIASES], FUSED_BIASES).items())
        else:
            for key, published in names.items():
                index, part, _ = key.split(".")
                yield from entries(published, weights[part].select(int(index))).items()

    def _float(self, key: str) -> Tensor:
        """A layer's is dequantised into the form of the module that it replaced."""
        if key in self.plain:
            return self._fetched(key, self.plain[key])
        name, _, last = key.rpartition(".")
        layer, (weights, rest) = self.form.layers[name], self._weights(name)
        if not isinstance(layer, Experts):
            values = weights["weight"].dequantize(layer.compute_dtype)
        elif last in FUSED_BIASES:
            return _fused(layer, [rest[x] for x in BIASES], FUSED_BIASES)[last]
        else:
            stacks = [
                torch.stack(
                    [weights[part].select(i).dequantize(layer.compute_dtype).cpu() for i in range(layer.num_experts)]
                )
                for part in (PROJECTIONS[:2] if last == FUSED[0] else PROJECTIONS[2:])
            ]
            values = joined(stacks[0], stacks[1], layer.interleaved) if last == FUSED[0] else stacks[0]
        return values.mT if layer.transposed else values

    def _renamed(self, key: str, published: str) -> Iterator[tuple[str, Tensor]]:
        name, _, last = key.rpartition(".")
        if name not in self.form.unrolled:
            yield published, self._float(key)
            return
        for part, stack in unfused(last, self._float(key), True, False).items():
            yield from ((f"{published.removesuffix(last)}{i}.{part}.weight", x) for i, x in enumerate(stack))

    def _converted(self, keys: list[str]) -> Iterator[tuple[str, Tensor]]:
        yield from self.form.naming.published({key: self._float(key).cpu() for key in keys}).items()

    def _unused(self, source: Stored) -> Iterator[tuple[str, Tensor]]:
        if self.form.takes_unused(source):
            yield from self.form.encoding.entries(source.name, source.weight("cpu", False)).items()
        else:
            yield source.name, source.values("cpu", self.model.dtype if source.format else source.parts["data"].dtype)

    def tensors(self, unused: list[Stored]) -> Iterator[tuple[str, Tensor]]:
        widened = (name for name in self.states if name not in self.form.outlines)
        keys = [
            *self.plain,
            *(f"{name}.{key}" for name in widened for key in _float_keys(self.form.layers[name]) if key != "bias"),
        ]
        names, groups = self.form.naming.sorted(keys)
        steps = {key: self._renamed(key, published) for key, published in names.items()}
        steps |= {keys[0]: self._converted(keys) for keys in groups}
        steps |= {name: self._quantized(name) for name in self.states if name in self.form.outlines}
        order = sorted(steps, key=dot_natural_key)  # so a layer's tensors lie together
        for step in logging.tqdm(
            [*map(steps.pop, order), *map(self._unused, unused)], desc="Writing weights", leave=False
        ):
            yield from step


def _write(form: Form, folder: Path, state: State, shard_bytes: int, variant: str | None) -> list[str]:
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

    single, index = shards.file_names(variant)
    stem = re.escape(single.removesuffix(".safetensors"))
    ours = re.compile(rf"(generation_|hf_quant_)?config\.json|{stem}(-\d+-of-\d+)?\.safetensors|{re.escape(index)}")
    with atomic.replacing(folder, lambda name: bool(ours.fullmatch(name))) as new:
        try:
            if model.is_remote_code():
                custom_object_save(model, new, config=config)
            config.save_pretrained(new)
            if model.can_generate():
                (new / "generation_config.json").write_text(model.generation_config.to_json_string(), encoding="utf-8")
            shards.write(new, writer.tensors(unused), shard_bytes, variant)
            companions.bring_tokenizer(model, new, folder.expanduser())
        except OSError as error:
            raise OSError(f"{folder}: {error}; the folder is as it was") from error
        return sorted(os.listdir(new))


def save(model: Any, folder: str | os.PathLike[str]) -> None:
    _write(Form(model, with_masters=True), Path(folder), model.state_dict(), SHARD_BYTES, None)


def save_pretrained(
    model: Any,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    state_dict: State | None = None,
    push_to_hub: bool = False,
    max_shard_size: int | str = SHARD_BYTES,
    variant: str | None = None,
    token: str | bool | None = None,
    save_peft_format: bool = True,
    save_original_format: bool = True,
    **keywords: Any,
) -> None:
    """In place of transformers' own. Masters are saved as they are."""
    is_writer, parallel = (
        model.should_save_on_this_rank(is_main_process),
        getattr(model.config, "distributed_config", None),
    )
    state = model.state_dict() if state_dict is None else state_dict
    state = model.gather_sharded_state_dict_for_save(model, state, parallel, save_on_this_rank=is_writer)
    if is_writer:
        size = parse_size_to_int(max_shard_size) if isinstance(max_shard_size, str) else max_shard_size
        form = Form(model, False, None if save_original_format else [])
        written = _write(form, Path(save_directory), state, size, variant)
    if is_writer and push_to_hub:
        hub, name = HfApi(token=token), keywords.pop("repo_id", Path(save_directory).name)
        upload = {key: keywords.pop(key) for key in ("commit_message", "create_pr") if key in keywords}
        hub.upload_folder(
            repo_id=hub.create_repo(name, exist_ok=True, **keywords).repo_id,
            folder_path=save_directory,
            allow_patterns=written,
            **upload,
        )
    model.barrier_after_gathered_checkpoint_save(parallel)
