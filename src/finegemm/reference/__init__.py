"""Each operation in a few lines of plain torch: its specification, and the oracle of the tests."""

from finegemm.reference.matmul import Expected, matmul
from finegemm.reference.quantize import quantize

__all__ = ["Expected", "matmul", "quantize"]
