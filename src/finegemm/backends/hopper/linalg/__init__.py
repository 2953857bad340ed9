"""The panel kernels of LU, Cholesky and QR, and the solves' helpers."""
