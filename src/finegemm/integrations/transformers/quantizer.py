"""`QuantizationConfig`, and the quantiser through which `from_pretrained` makes a model with our layers."""

import copy
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import modeling_utils
from transformers.core_model_loading import (
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from finegemm.base.formats import Format
from finegemm.checkpoints import packings, shards
from finegemm.checkpoints.folder import Folder, commit_of
from finegemm.checkpoints.scheme import Scheme, scheme_of
from finegemm.integrations.transformers import companions, form, handover
from finegemm.integrations.transformers.loading import Loading
from finegemm.integrations.transformers.matching import Matching
from finegemm.integrations.transformers.routing import SingleExperts
from finegemm.nn.obstacles import Skip
from finegemm.nn.weight import format_for_layers, title
from finegemm.ops.checks import check_switch

METHOD = "finegemm"


@register_quantization_config(METHOD)
class QuantizationConfig(QuantizationConfigMixin):
    """Given to `from_pretrained`, it makes the model's linear layers and experts finegemm's.

    A float checkpoint is quantised as it is read, for the layers that `convert` would take. A quantised one keeps its
    formats and its bits.

    Args:
        format, block: as for `convert`. The default is FP8 for a float checkpoint. A quantised one that has no layer in
            that format is refused.
        skip: as for `convert`. Quantised weights of skipped layers are widened to floats.
        training: as for `convert`. Quantised weights are then widened to masters.
    """

    # For the quantiser, from `load` and from the checkpoint.
    _device: torch.device | None = None  # unlike a device_map, it needs no accelerate
    _is_strict = False  # about the shapes of all tensors
    _section: Any = None  # the checkpoint's own quantization_config

    def __init__(
        self,
        format: str | None = None,
        block: tuple[int | None, int | None] | None = None,
        *,
        skip: Skip = (),
        training: bool = False,
        quant_method: str = METHOD,
    ) -> None:
        check_switch("training", training)
        self.quant_method: Any = METHOD
        self.format, self.block, self.training = format, block, training
        self.skip = skip if callable(skip) or isinstance(skip, str) else list(skip)
        self._layers_format()

    def _layers_format(self) -> Format:
        return format_for_layers("fp8" if self.format is None else self.format, self.block, self.training)

    def to_dict(self) -> dict[str, Any]:
        skip = repr(self.skip) if callable(self.skip) else self.skip
        return {
            "quant_method": METHOD,
            "format": self.format,
            "block": self.block,
            "skip": skip,
            "training": self.training,
        }

    def __deepcopy__(self, memo: Any) -> "QuantizationConfig":
        return copy.copy(self)  # `skip` may be a method of anything

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QuantizationConfig) and self.to_dict() == other.to_dict()


def _entries_in(files: list[Path]) -> dict[str, shards.Entry]:
    if not all(file.suffix == ".safetensors" for file in files):
        raise ValueError(f"{files[0]} is no safetensors file; pickled weights are not read")
    try:
        return {name: entry for file in files for name, entry in shards.entries_in(file).items()}
    except (OSError, ValueError):  # the index knows which tensors are lost
        for index in files[0].parent.glob("model.safetensors.index*.json"):
            shards.entries_by_index(Folder(files[0].parent), index.name)
        raise


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):
    quantization_config: QuantizationConfig

    def __init__(self, quantization_config: QuantizationConfig, **keywords: Any) -> None:
        # Else transformers would read every tensor ahead, ours too, and leave the types of floats as they are.
        super().__init__(quantization_config, pre_quantized=False)
        self.files: list[Path] = []
        self.loading: Loading | None = None

    is_trainable = is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def update_device_map(self, device_map: Any) -> Any:
        device = self.quantization_config._device
        self.device_map = device_map if device is None else {"": device}
        return self.device_map

    def validate_environment(self, *arguments: Any, device_map: Any = None, **keywords: Any) -> None:
        self.device_map = device_map  # it is called again once "auto" is resolved

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **keywords: Any) -> None:
        if not checkpoint_files:
            raise ValueError("finegemm's QuantizationConfig needs a checkpoint's files; give other models to convert")
        self.files, self.model = [Path(file).absolute() for file in checkpoint_files], model

    def _scheme(self, entries: dict[str, shards.Entry]) -> Scheme | None:
        section, source, file = self.quantization_config._section, self.model.name_or_path, "config.json"
        if section is None and any(name.endswith("weight_scale") for name in entries):  # ModelOpt's older exports
            commit, file = commit_of(self.files[0]), "hf_quant_config.json"
            is_local = (self.files[0].parent / file).exists() or Path(source).is_dir()
            section = (Folder(self.files[0].parent) if is_local else Folder(source, revision=commit)).json(file)
        if section is None:
            return None
        try:
            return scheme_of(section, self.model.config.to_dict())
        except ValueError as error:
            raise ValueError(f"{source}: {file}: {error}") from None

    def _format_for_floats(self, stored: dict[str, packings.Stored]) -> Format | None:
        config, found = self.quantization_config, {x.format for x in stored.values() if x.format}
        if not found:
            return config._layers_format()
        wanted = config._layers_format()
        is_there = any(x.name == wanted.name and (config.block is None or x.block == wanted.block) for x in found)
        if (config.format or config.block) and not (is_there or config.training):
            raise ValueError(
                f"{self.model.name_or_path} is quantised already, to {' and '.join(sorted({*map(title, found)}))}, "
                f"which {title(wanted)} would round again; leave the format out, or load the float model"
            )
        return None

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """The first moment at which both the model and its renamings are known."""
        if self.loading or not self.files:  # an adapter is being loaded
            return weight_conversions
        config, entries = self.quantization_config, _entries_in(self.files)
        scheme = self._scheme(entries)
        stored = packings.stored_in(entries, scheme)
        self.transforms = copy.deepcopy(weight_conversions)  # they remember what they have seen
        format, matching = self._format_for_floats(stored), Matching(self.model, stored, self.transforms)
        for key in matching.misfits if config._is_strict else ():
            matching.refuse_misfit(key)
        self.loading = loading = Loading(self.model, matching, format, config.skip, config.training)
        needless = {source.name for source in matching.unused if scheme and packings.NEEDLESS.search(source.name)}
        if scheme and (differences := "; and for ".join(scheme.differences(needless))):
            warnings.warn(f"finegemm: {self.model.name_or_path} asks for {differences}", stacklevel=2)
        if not loading.jobs:
            return weight_conversions
        handover.extend_parallel_plans(loading)
        handover.spare_from_initialisation(loading)
        renamings = [x for x in copy.deepcopy(weight_conversions) if isinstance(x, WeightRenaming)]
        renamed = {name: rename_source_key(name, renamings, [])[0] for name in sorted(entries, key=dot_natural_key)}
        keys, target = {renamed[name] for name in loading.taken | needless}, next(iter(loading.jobs))
        ours = handover.Handover(keys, target, lambda: handover.results(loading, self.device_map or {"": "cpu"}))
        return [ours, *weight_conversions]

    def postprocess_model(self, model: Any, **keywords: Any) -> Any:
        """It leaves a model that is like one from `convert`, so that no library treats the two differently."""
        loading, files = self.loading, self.files
        assert loading
        self.loading, self.files = None, []
        loading.finish()
        for name in "hf_quantizer", "is_quantized", "quantization_method":
            vars(model).pop(name, None)
        has_other_names = any(isinstance(group, SingleExperts) for group in loading.matching.results)
        model._weight_conversions = None if has_other_names else [x for x in self.transforms if x.was_used()]
        companions.remember(model, files, loading.matching)
        del model.config.quantization_config
        if section := form.section_of(model):
            model.config.quantization_config = section
        return model.train(self.quantization_config.training)


def _taking_over(get_hf_quantizer: Callable[..., Any]) -> Callable[..., Any]:
    """transformers gives a quantised checkpoint to the quantiser that its config names, and refuses any other."""

    @functools.wraps(get_hf_quantizer)
    def with_ours_first(config: Any, quantization_config: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(quantization_config, QuantizationConfig):
            quantization_config = copy.copy(quantization_config)
            for holder in config.get_text_config(decoder=True), config:
                if (section := vars(holder).pop("quantization_config", None)) is not None:
                    quantization_config._section = section.to_dict() if hasattr(section, "to_dict") else section
        return get_hf_quantizer(config, quantization_config, *arguments, **keywords)

    return with_ours_first


vars(modeling_utils)["get_hf_quantizer"] = _taking_over(vars(modeling_utils)["get_hf_quantizer"])
