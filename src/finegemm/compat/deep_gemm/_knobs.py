"""DeepGEMM's process-wide switches. Those that were never set leave finegemm's own settings in force."""

from typing import Any

import torch

knobs: dict[str, Any] = {}  # as the keywords of finegemm's operations
_tensor_core_share = 100


def _device_sms() -> int:
    return torch.cuda.get_device_properties().multi_processor_count if torch.cuda.is_available() else 1


def _check_range(name: str, value: Any, most: int) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} is a {type(value).__name__}; expected an int")
    if not 0 <= value <= most:
        raise RuntimeError(f"{name} is {value}; expected 0 to {most}")


def set_num_sms(num_sms: int) -> None:
    """0 restores all."""
    _check_range("num_sms", num_sms, _device_sms())
    # A cap also turns overlapped launch off, which restoring the full count must not do.
    knobs["num_sms"] = num_sms % _device_sms() or None


def get_num_sms() -> int:
    return knobs.get("num_sms") or _device_sms()


def set_pdl(enabled: bool) -> None:
    knobs["overlap"] = bool(enabled)


def get_pdl() -> bool:
    return knobs.get("overlap", False)


def use_deterministic_algorithms(enabled: bool) -> None:
    """Every call is deterministic anyway. This makes them batch-invariant."""
    knobs["batch_invariant"] = True if enabled else None


def get_deterministic_algorithms() -> bool:
    return bool(knobs.get("batch_invariant"))


# These tune DeepGEMM's own kernels, and mean nothing to ours.


def set_tc_util(percent: int) -> None:
    global _tensor_core_share
    _check_range("percent", percent, 100)
    _tensor_core_share = percent or 100


def get_tc_util() -> int:
    return _tensor_core_share


def set_ignore_compile_dims(ignore: bool) -> None:
    pass


def set_block_size_multiple_of(multiple: int | tuple[int, int] | None = None, *, value: Any = None) -> None:
    pass
