"""Projections of one input. Engines run them as one product with one NVFP4 global scale, so they must share it."""

from collections.abc import Iterable

import torch
from torch import Tensor

from finegemm.nn.sharding import whole

_SETS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("q_a_proj", "kv_proj"),  # DeepSeek-V4's attention,
    ("kv_proj", "gate_proj"),  # its compressor,
    ("wk", "weights_proj"),  # and V3.2's indexer
)


def sets_of(names: Iterable[str]) -> list[list[str]]:
    """Among modules of those names, with or without an adapter's wrapper."""
    found: dict[tuple[str, tuple[str, ...]], list[str]] = {}
    for name in names:
        parent, _, last = name.replace(".base_layer", "").rpartition(".")
        for members in (x for x in _SETS if last in x):
            found.setdefault((parent, members), []).append(name)
    return [x for x in found.values() if len(x) > 1]


def amax_of(*matrices: Tensor) -> Tensor:
    """The largest finite magnitude in any of them, for each index of their batch axes."""
    each = [whole(x.detach().nan_to_num(0, 0, 0).abs_().amax((-2, -1))) for x in matrices]
    return torch.stack([x.to(each[0].device) for x in each]).amax(0)
