"""Keeps torch's own FP32 products in full precision while ours use them, whatever the program has allowed."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from finegemm.base import forks
from finegemm.base.torch_private import DisableAutocast, DisableTorchFunction

_libraries: Any = torch.backends
_lock = threading.Lock()
_users = 0
_restore = ExitStack()


@contextmanager
def full_precision() -> Iterator[None]:
    """Also turns off gradients, autocast and `accelerate`. The switches hold for the process, so users are counted."""
    global _users
    with forks.delayed(_lock):
        _users += 1
        for switch in _libraries.cuda.matmul, _libraries.mkldnn.matmul:
            if switch.fp32_precision not in ("none", "ieee"):
                _restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
    try:
        with torch.no_grad(), DisableAutocast(), DisableTorchFunction():
            yield
    finally:
        with forks.delayed(_lock):
            _users -= 1
            if not _users:
                _restore.close()
