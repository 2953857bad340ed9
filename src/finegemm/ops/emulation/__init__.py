"""FP32 and FP64 products from products of bytes, by the second Ozaki scheme. docs/emulation.md has the mathematics."""
