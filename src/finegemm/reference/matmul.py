"""What `matmul` approximates, and how closely."""

from typing import NamedTuple

import torch
from torch import Tensor

from finegemm.base.quantized import Quantized

# The error allowed on top of the result's rounding, in units of the typical magnitude sqrt(sum(a² b²)).
# Hopper's tensor cores keep about 13 bits within one K block of FP8, and truncate in FP32 otherwise.
FP8_TOLERANCE = 2.0**-8
HALF_TOLERANCE = 2.0**-12


class Expected(NamedTuple):
    exact: Tensor
    slack: Tensor

    def worst_error(self, result: Tensor) -> float:
        """The largest error of any element, as a share of what is allowed: at most 1 if right. NaN is infinite."""
        number = torch.finfo(result.dtype)
        rounding = (number.eps / 2 + 2.0**-22) * self.exact.abs().clamp(min=number.smallest_normal)
        shares = (result.double() - self.exact).abs() / (rounding + self.slack)
        return shares.nan_to_num(nan=torch.inf, posinf=torch.inf).max().item() if shares.numel() else 0.0


def exact_values(x: Tensor | Quantized) -> Tensor:
    return x.dequantize(torch.float64) if isinstance(x, Quantized) else x.double()


def matmul(a: Tensor | Quantized, b: Tensor | Quantized, *addends: Tensor) -> Expected:
    """a @ b plus the addends, in FP64. Each addend allows for one more rounding in FP32."""
    return product(exact_values(a), exact_values(b), isinstance(a, Quantized), *addends)


def product(left: Tensor, right: Tensor, fp8: bool, *addends: Tensor) -> Expected:
    tolerance = FP8_TOLERANCE if fp8 else HALF_TOLERANCE
    exact, slack = left @ right, tolerance * (left.square() @ right.square()).sqrt()
    for addend in addends:
        exact, slack = exact + addend.double(), slack + 2.0**-23 * addend.double().abs()
    return Expected(exact, slack)
