"""Hands transformers' `save_pretrained` to our own writer, for models with our layers.

Left alone, it would write quantised values and not say so. It has no hook for a model that it did not quantise itself,
and a layer cannot know the models that hold it. So the method is wrapped, once the first layer exists.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from finegemm.nn.layer import Layer


def _wrapped(save_pretrained: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(save_pretrained)
    def with_our_layers(model: Any, *arguments: Any, **keywords: Any) -> Any:
        # Adapters alone, and torch's distributed checkpoints, are no concern of ours.
        is_plain = getattr(model, "_hf_peft_config_loaded", False) or keywords.get("distributed_checkpoint")
        if is_plain or not any(isinstance(module, Layer) for module in model.modules()):
            return save_pretrained(model, *arguments, **keywords)
        from finegemm.integrations.transformers import saving

        return saving.save_pretrained(model, *arguments, **keywords)

    vars(with_our_layers)["knows_our_layers"] = True
    return with_our_layers


def install() -> None:
    """It imports nothing: without transformers' models there is nothing to save."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base and not hasattr(base.save_pretrained, "knows_our_layers"):
        base.save_pretrained = _wrapped(base.save_pretrained)
