"""Chooses a config of the GEMM for a shape. Nothing here needs a GPU."""
