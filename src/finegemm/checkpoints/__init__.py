"""Checkpoints in safetensors: their files, their quantization_config and their packings. It knows no model."""
