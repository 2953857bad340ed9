"""The one GEMM kernel, its parts, and its launchers."""
