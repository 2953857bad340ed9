"""Compiles, caches, loads and launches CUDA kernels. Knows nothing of matrices."""
