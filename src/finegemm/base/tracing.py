"""What torch may put between a tensor and its memory: tracers, dispatch modes, transforms and wrappers."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from finegemm.base.layout import reach_of

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_traced() -> bool:
    """Whether torch must see each operation. It cannot see a kernel that is launched on bare addresses."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or is_transformed()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_transformed() -> bool:
    """By torch.func or torch.jit.trace, which our operators serve only in part."""
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def is_recorded() -> bool:
    """As is_traced, but not for a dispatch mode that only looks on while real tensors are computed."""
    return bool(
        is_transformed()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or any(map(torch._C._get_dispatch_mode, torch._C._TorchDispatchModeKey.__members__.values()))
    )


def may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def is_wrapper(tensor: Tensor) -> bool:
    """Such as a DTensor or a fake tensor, whose values are not at its address."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def has_memory(tensor: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], address: int) -> bool:
    """Whether its storage holds all its elements. The rest is passed in since asking for it again takes time."""
    reach, size, offset = reach_of(shape, strides), tensor.itemsize, tensor.storage_offset()
    return not reach or (address > offset * size and (offset + reach) * size <= tensor.untyped_storage().nbytes())


def lacks_memory(tensor: Tensor) -> bool:
    """Of a dense tensor that is no wrapper."""
    return not has_memory(tensor, tensor.shape, tensor.stride(), tensor.data_ptr())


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
        if x.layout == torch.strided and not (is_wrapper(x) or x.is_meta or x.is_nested or x._is_zerotensor()):
            check_own_memory(name, x)
