"""What the indexer's logits approximate, and how closely."""

from torch import Tensor

from finegemm.reference.matmul import Expected, product


def logits(q: Tensor, keys: Tensor, scales: Tensor, weights: Tensor) -> Expected:
    """Of every query [S, H, D] and every key [T, D], in FP64."""
    scores, slack = product(q.double(), keys.double().mT, fp8=True)
    factors = weights.double()[..., None] * scales.double()
    return Expected((factors * scores.relu()).sum(1), (factors * slack).square().sum(1).sqrt())
