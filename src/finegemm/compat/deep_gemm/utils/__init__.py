"""Casts and layouts."""

from finegemm.compat.deep_gemm.utils.dist import *  # noqa: F403
from finegemm.compat.deep_gemm.utils.layout import *  # noqa: F403
from finegemm.compat.deep_gemm.utils.math import *  # noqa: F403
