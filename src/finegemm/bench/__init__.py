"""The benchmark: its shapes, contenders, timing and report."""
