"""Each operation in a few lines of plain torch: its specification, and the oracle of the tests."""

from finegemm.reference.grouped import grouped_mm
from finegemm.reference.indexer import logits
from finegemm.reference.matmul import Expected, matmul
from finegemm.reference.moe import moe, swiglu
from finegemm.reference.quantize import quantize

__all__ = ["Expected", "grouped_mm", "logits", "matmul", "moe", "quantize", "swiglu"]
