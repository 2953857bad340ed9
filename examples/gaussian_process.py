"""Gaussian-process regression in plain torch. One line, `with fg.accelerate()`, speeds it up on a GPU.

python examples/gaussian_process.py [points]
"""

import contextlib
import sys
import time

import torch

import finegemm as fg


def covariance(x, y, length):
    return torch.exp(-0.5 * (torch.cdist(x, y) / length) ** 2)


def regress(x, y, queries, length, noise=0.01):
    """The predictions, and the negative log likelihood without its constant."""
    lower = torch.linalg.cholesky(covariance(x, x, length) + noise * torch.eye(len(x), dtype=x.dtype, device=x.device))
    whitened = torch.linalg.solve_triangular(lower, y, upper=False)
    weights = torch.linalg.solve_triangular(lower.mT, whitened, upper=True)
    return covariance(queries, x, length) @ weights, whitened.square().sum() / 2 + lower.diagonal().log().sum()


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000 if device == "cuda" else 2000
    torch.manual_seed(0)
    x, queries = (6 * torch.rand(n, 2, dtype=torch.float64, device=device) for n in (count, 1000))
    y = x.sin().prod(1, keepdim=True) + 0.1 * torch.randn_like(x[:, :1])

    for name, context in ("torch", contextlib.nullcontext), ("finegemm", fg.accelerate):
        for _ in range(2):  # the first time compiles
            start = time.perf_counter()
            with context():
                predictions, loss = regress(x, y, queries, length=1.0)
            error = (predictions - queries.sin().prod(1, keepdim=True)).square().mean().sqrt().item()
        print(f"{name:9}{time.perf_counter() - start:6.3f} s, error {error:.6f}, loss {loss:.6f}")


if __name__ == "__main__":
    main()
