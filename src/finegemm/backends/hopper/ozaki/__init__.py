"""FP32 and FP64 products, emulated on the INT8 tensor cores by the Ozaki scheme."""
