"""The back ends, and the choice between them."""

import torch

from finegemm.backends import hopper, plain
from finegemm.backends.interface import Backend
from finegemm.base.notices import warn_once

# Fastest first. The last one serves every device.
ALL: dict[str, Backend] = {hopper.NAME: hopper, plain.NAME: plain}


def choose(name: str, device: torch.device) -> Backend:
    """The back end of that name, or for "auto" the fastest that serves the device."""
    if name != "auto":
        if obstacle := ALL[name].obstacle(device):
            raise ValueError(f"backend is {name!r}, but {obstacle}; use backend='auto'")
        return ALL[name]
    obstacle = hopper.obstacle(device)
    if obstacle is None:
        return hopper
    if device.type == "cuda":
        warn_once(f"using the slow {plain.NAME!r} back end, because {obstacle}")
    return plain
