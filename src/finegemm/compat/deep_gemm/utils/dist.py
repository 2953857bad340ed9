"""Helpers for tests that run in several processes."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

__all__ = ["init_dist", "uneven_all_gather"]


def init_dist(local_rank: int, num_local_ranks: int) -> tuple[int, int, Any]:
    """Returns the rank, the number of ranks and their group. WORLD_SIZE and RANK count nodes here."""
    nodes, node = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    address = f"tcp://{os.environ.get('MASTER_ADDR', '127.0.0.1')}:{os.environ.get('MASTER_PORT', 29500)}"
    if torch.cuda.is_available():
        torch.cuda.set_device(local_rank)
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(
        backend, address, world_size=nodes * num_local_ranks, rank=node * num_local_ranks + local_rank
    )
    return dist.get_rank(), dist.get_world_size(), dist.group.WORLD


def uneven_all_gather(tensor: Tensor, dim: int = 0, group: Any = None) -> Tensor:
    """Every rank's tensor, joined along `dim`, in which their sizes may differ."""
    own, ranks = tensor.movedim(dim, 0), range(dist.get_world_size(group))
    sizes = [tensor.new_zeros(1, dtype=torch.int64) for _ in ranks]
    dist.all_gather(sizes, tensor.new_full((1,), len(own), dtype=torch.int64), group)
    padded = own.new_zeros(max(map(int, sizes)), *own.shape[1:])
    padded[: len(own)] = own
    parts = [torch.empty_like(padded) for _ in ranks]
    dist.all_gather(parts, padded, group)
    return torch.cat([part[: int(size)] for part, size in zip(parts, sizes, strict=True)]).movedim(0, dim)
