"""What torch may put between a tensor and its memory: tracers, dispatch modes, transforms and wrappers."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from finegemm.base import torch_private
from finegemm.base.layout import reach_of
from finegemm.base.torch_private import dispatch_modes, is_jit_tracing, is_pre_dispatch, is_under_functorch


def is_traced() -> bool:
    """Whether torch must see each operation. It cannot see a kernel that is launched on bare addresses."""
    return is_compiling() or dispatch_modes() > 0 or is_under_functorch() or is_jit_tracing() or is_pre_dispatch()


def is_transformed() -> bool:
    """By torch.func or torch.jit.trace, which our operators serve only in part."""
    return is_under_functorch() or is_jit_tracing()


def is_recorded() -> bool:
    """As is_traced, but not for a dispatch mode that only looks on while real tensors are computed."""
    return is_transformed() or is_pre_dispatch() or torch_private.has_recording_mode()


def is_wrapper(tensor: Tensor) -> bool:
    """Such as a DTensor or a fake tensor, whose values are not at its address."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def lacks_memory(tensor: Tensor) -> bool:
    """Whether the storage of a dense tensor that is no wrapper misses some of its elements."""
    size = tensor.itemsize
    span = tensor.nbytes if tensor.is_contiguous() else reach_of(tensor.shape, tensor.stride()) * size
    start = tensor.storage_offset() * size
    return span > 0 and not (tensor.data_ptr() > start and start + span <= tensor.untyped_storage().nbytes())


def check_own_memory(name: str, tensor: Tensor) -> None:
    """Of a dense tensor that is no wrapper."""
    if lacks_memory(tensor):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)}, but no memory for it; if its storage was freed, as by FSDP or "
            "offloading, bring it back first"
        )


def check_memory(**tensors: Tensor) -> None:
    """For what torch's own kernels are to read. They serve its wrappers, but crash on a storage that was freed."""
    for name, x in () if is_traced() else tensors.items():
        is_special = is_wrapper(x) or x.is_meta or x.is_nested
        if x.layout == torch.strided and not (is_special or torch_private.is_zero_tensor(x)):
            check_own_memory(name, x)
