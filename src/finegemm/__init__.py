"""Matrix multiplication on low-precision tensor cores, with fine-grained scaling."""

from finegemm import compat, linalg, nn
from finegemm.acceleration import accelerate
from finegemm.base.monitoring import monitor
from finegemm.base.notices import SlowPathWarning
from finegemm.base.options import settings
from finegemm.base.quantized import Quantized
from finegemm.base.version import __version__
from finegemm.checkpoints.load import load
from finegemm.checkpoints.save import save
from finegemm.nn.conversion import convert
from finegemm.ops.grouped_mm import grouped_mm
from finegemm.ops.matmul import matmul
from finegemm.ops.moe import moe
from finegemm.ops.quantize import quantize

__all__ = [
    "Quantized",
    "SlowPathWarning",
    "__version__",
    "accelerate",
    "compat",
    "convert",
    "grouped_mm",
    "linalg",
    "load",
    "matmul",
    "moe",
    "monitor",
    "nn",
    "quantize",
    "save",
    "settings",
]
