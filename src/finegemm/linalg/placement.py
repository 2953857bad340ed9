"""Which devices or processes a call is to use."""

from collections.abc import Sequence
from typing import Any

import torch

from finegemm.base.tracing import is_recorded
from finegemm.linalg.teams import ProcessTeam, is_dtensor
from finegemm.ops.checks import check_plain, check_traceable

Devices = Sequence[torch.device | str | int]


def _gpus_here() -> str:
    count = torch.cuda.device_count()
    return f"this process sees {count} GPU{'s' * (count != 1)}"


def listed_devices(devices: Devices) -> list[torch.device]:
    if not isinstance(devices, Sequence) or isinstance(devices, str):
        raise TypeError(f"devices is {devices!r}; expected a list such as ['cuda:0', 'cuda:1']")
    if not devices:
        raise ValueError("devices is empty; expected at least one device")
    found = []
    for entry in devices:
        try:
            device = torch.device("cuda", entry) if type(entry) is int else torch.device(entry)
        except (RuntimeError, TypeError):
            raise ValueError(f"devices has {entry!r}; expected devices such as 'cuda:0' or 'cpu'") from None
        if device.type not in ("cuda", "cpu"):
            raise ValueError(f"devices has {entry!r}; expected only CUDA devices and 'cpu'")
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise ValueError(f"devices has {str(device)!r}, but {_gpus_here()}")
        found.append(torch.empty(0, device=device).device)  # with its index
    return found


def first_gpus(count: int, start: torch.device) -> list[torch.device]:
    """From that device on, if it is one."""
    if count > torch.cuda.device_count():
        raise ValueError(f"num_gpus is {count}, but {_gpus_here()}")
    return [torch.device("cuda", ((start.index or 0) + i) % torch.cuda.device_count()) for i in range(count)]


def process_team(tensors: dict[str, Any], matrix_name: str, group: Any) -> ProcessTeam:
    """Only the matrix has to be a sharded DTensor."""
    if is_recorded():
        raise RuntimeError("process_group and DTensors cannot be used under a tracer, fake tensors or torch.func")
    matrix = tensors[matrix_name]
    if not is_dtensor(matrix):
        raise TypeError(
            f"{matrix_name} is a {type(matrix).__name__}; with process_group, expected a DTensor in Shard(1)"
        )
    mesh = matrix.device_mesh
    if mesh.ndim != 1:
        raise ValueError(f"{matrix_name}'s mesh has {mesh.ndim} dimensions; expected 1")
    group = mesh.get_group() if group is None else group
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"process_group is {group!r}; expected a torch.distributed.ProcessGroup")
    if (ranks := torch.distributed.get_process_group_ranks(group)) != mesh.mesh.tolist():
        raise ValueError(f"process_group has the ranks {ranks}, and {matrix_name}'s mesh {mesh.mesh.tolist()}")
    for name, x in tensors.items():
        if not torch.is_tensor(tensors[name]):
            raise TypeError(f"{name} is a {type(x).__name__}; expected a torch.Tensor")
        if x.ndim > 2:
            raise ValueError(f"{name} has shape {tuple(x.shape)}; with process_group, expected no batch")
        if x.device != matrix.device or (is_dtensor(x) and x.device_mesh != mesh):
            raise ValueError(f"{name} and {matrix_name} are on different devices or meshes; move them to one")
        if x.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} needs a gradient, which process_group does not give; use torch.no_grad()")
        check_traceable(**{name: x})
        check_plain(**{name: x.to_local() if is_dtensor(x) else x})
        if is_dtensor(x):
            (placement,) = x.placements
            sharded = x.ndim == 2 and (placement.is_shard(1) or placement.is_shard(-1))
            if not (sharded or (placement.is_replicate() and name != matrix_name)):
                expected = ["Shard(1)"] * (x.ndim == 2 or name == matrix_name) + ["Replicate()"] * (name != matrix_name)
                raise ValueError(f"{name} is placed as {placement!r}; expected {' or '.join(expected)}")
    return ProcessTeam(group, mesh, matrix.device)
