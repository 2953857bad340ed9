"""The logits of the sparse-attention indexer."""
