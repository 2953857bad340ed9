"""Other libraries of 4-bit kernels. Each is imported only when a case calls it."""

import importlib.util

import torch


def installed(package: str, device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec(package) is not None
