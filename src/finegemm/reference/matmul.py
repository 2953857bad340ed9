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


def is_fp8(x: Tensor | Quantized) -> bool:
    return isinstance(x, Quantized) and x._format.is_plain_fp8


def may_sum_in_fp8(a: Tensor | Quantized, b: Tensor | Quantized) -> bool:
    return is_fp8(a) and (is_fp8(b) or (isinstance(b, Quantized) and b.format == "mxfp4"))


def widened_type(a: Tensor | Quantized, b: Tensor | Quantized) -> torch.dtype | None:
    """The type to which a product may round its Quantized operands, if it widens any."""
    floats = [x.dtype for x in (a, b) if isinstance(x, Tensor)]
    return None if len(floats) == 2 or (is_fp8(a) and is_fp8(b)) else [*floats, torch.bfloat16][0]


def matmul(a: Tensor | Quantized, b: Tensor | Quantized, *addends: Tensor) -> Expected:
    """a @ b plus the addends, in FP64. Each addend allows for one more rounding in FP32."""
    return product(exact_values(a), exact_values(b), may_sum_in_fp8(a, b), *addends, widened=widened_type(a, b))


def product(left: Tensor, right: Tensor, fp8: bool, *addends: Tensor, widened: torch.dtype | None = None) -> Expected:
    """If it is `widened` to a type, the sums of the values that are rounded to that are right too."""
    tolerance = FP8_TOLERANCE if fp8 else HALF_TOLERANCE
    exact, slack = left @ right, tolerance * (left.square() @ right.square()).sqrt()
    if widened is not None:
        left_error, right_error = ((x.float().to(widened) - x).nan_to_num(0) for x in (left, right))
        slack = slack + (left_error @ right).abs() + ((left + left_error) @ right_error).abs()
    for addend in addends:
        exact, slack = exact + addend.double(), slack + 2.0**-23 * addend.double().abs()
    return Expected(exact, slack)
