"""A Mixture-of-Experts layer whose experts are spread over the ranks of torch.distributed.

    torchrun --nproc-per-node 2 examples/expert_parallel.py

It uses NCCL if every rank has a GPU of its own, and otherwise gloo on the CPU.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor

import finegemm as fg

TOKENS, TOP_K, EXPERTS, HIDDEN, INNER = 64, 4, 16, 512, 256


def from_all_ranks(tensor: Tensor) -> Tensor:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.contiguous())
    return torch.cat(parts)


def expert_parallel_moe(x: Tensor, gate_up: fg.Quantized, down: fg.Quantized, ids: Tensor, weights: Tensor) -> Tensor:
    """Every rank passes as many tokens as the others, and its own run of the experts. `ids` count all experts."""
    rank = dist.get_rank()
    # The other ranks' experts fall outside [0, G), where they contribute nothing.
    own_ids = from_all_ranks(ids) - rank * down.shape[0]
    shares = fg.moe(from_all_ranks(x), gate_up, down, own_ids, from_all_ranks(weights), out_dtype=torch.float32)
    dist.all_reduce(shares)
    return shares.chunk(dist.get_world_size())[rank].to(x.dtype)


def run(device: torch.device) -> tuple[Tensor, Tensor]:
    """This rank's result, and what one process with all the experts makes of the same tokens."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if EXPERTS % ranks:
        raise SystemExit(f"{ranks} ranks cannot share {EXPERTS} experts evenly")
    torch.manual_seed(0)  # the same weights on every rank
    shapes = (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    gate_up, down = (fg.quantize(torch.randn(shape).to(device) / shape[2] ** 0.5, (128, 128)) for shape in shapes)

    torch.manual_seed(1 + rank)
    x = torch.randn(TOKENS, HIDDEN).to(device, torch.bfloat16)
    weights, ids = torch.randn(TOKENS, EXPERTS).to(device).softmax(1).topk(TOP_K)
    own = slice(rank * EXPERTS // ranks, (rank + 1) * EXPERTS // ranks)
    return expert_parallel_moe(x, gate_up[own], down[own], ids, weights), fg.moe(x, gate_up, down, ids, weights)


def main() -> None:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    spread, alone = run(torch.device("cuda" if on_gpus else "cpu"))
    print(f"rank {dist.get_rank()}: differs from one process by at most {(spread - alone).abs().max():.1e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
