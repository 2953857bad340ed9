"""What DeepGEMM's own tests and benchmarks use."""

from finegemm.compat.deep_gemm.testing.bench import bench, bench_kineto
from finegemm.compat.deep_gemm.testing.numeric import assert_bitwise_equal, calc_diff, count_bytes
from finegemm.compat.deep_gemm.testing.utils import get_arch_major, ignore_env, test_filter

__all__ = [
    "assert_bitwise_equal",
    "bench",
    "bench_kineto",
    "calc_diff",
    "count_bytes",
    "get_arch_major",
    "ignore_env",
    "test_filter",
]
