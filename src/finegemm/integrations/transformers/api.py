"""`load` and `save`. transformers is imported by the first call."""

import os
from typing import Any

import torch

from finegemm.base.optional import need
from finegemm.nn.obstacles import Skip
from finegemm.ops.checks import RESULT_TYPES, check_switch


def load(
    source: str | os.PathLike[str],
    *,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
    training: bool = False,
    skip: Skip = (),
    progress: bool = True,
    format: str | None = None,
    block: tuple[int | None, int | None] | None = None,
    **keywords: Any,
) -> Any:
    """A transformers model whose linear layers and experts are finegemm's.

    It calls `from_pretrained` of the checkpoint's architecture with a `QuantizationConfig`. Unlike that, it runs no
    code that a checkpoint names, and refuses one that lacks a tensor.

    Args:
        source: a folder, or a model's name on the Hugging Face hub.
        device: the default is the GPU, if there is one.
        dtype: of all that is not quantised; the default is the checkpoint's.
        progress: show a bar on a terminal.
        training, skip, format, block: as for `QuantizationConfig`.
        **keywords: for `from_pretrained`, such as `revision` or `device_map`.
    """
    if dtype not in (None, "auto", *RESULT_TYPES):
        raise TypeError(f"dtype is {dtype!r}; expected torch.bfloat16, torch.float16 or torch.float32")
    check_switch("progress", progress)
    need("transformers")
    from finegemm.integrations.transformers import opening, quantizer

    config = quantizer.QuantizationConfig(format, block, skip=skip, training=training)
    with opening.progress_bars(progress):
        return opening.from_pretrained(source, config, device, dtype=dtype, **keywords)


def came_quantized(model: Any) -> bool:
    """Whether a model from `load` had quantised matrices in its checkpoint."""
    from finegemm.integrations.transformers import companions

    return vars(model)[companions.RECORD]["is_quantized"]


def save(model: Any, folder: str | os.PathLike[str], *, progress: bool = True) -> None:
    """Writes a transformers model as a checkpoint in a standard format, which `load` and transformers read.

    The checkpoint changes in one step, and the folder keeps its other files. Master weights are quantised, so to resume
    training, call the model's `save_pretrained` instead.
    """
    if not isinstance(model, need("transformers").PreTrainedModel):
        raise TypeError(
            f"model is a {type(model).__name__}; expected a transformers model. Of others, save the state_dict"
        )
    from finegemm.integrations.transformers import opening, saving

    with opening.progress_bars(progress):
        saving.save(model, folder)
