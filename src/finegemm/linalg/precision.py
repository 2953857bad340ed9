"""Keeps torch's own products in full precision while a routine runs, as torch.linalg does for itself."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

_lock = threading.Lock()
_users = 0
_restore = ExitStack()


@contextmanager
def full_precision() -> Iterator[None]:
    """Also turns off gradients and `accelerate`. TF32's switch holds for the process, so its users are counted."""
    global _users
    with _lock:
        _users += 1
        libraries: Any = torch.backends
        for switch in libraries.cuda.matmul, libraries.mkldnn.matmul:
            if switch.fp32_precision not in ("none", "ieee"):
                _restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
                switch.fp32_precision = "ieee"
    try:
        with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
            yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _restore.close()
