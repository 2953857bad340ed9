"""Triton kernels. A batch of matrices is a tuple of its address and its three strides, which count elements."""
