"""Our kernels beside PyTorch and the hardware's limit, in one run."""
