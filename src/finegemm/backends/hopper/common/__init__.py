"""What the kernels and launchers of several operations use."""
