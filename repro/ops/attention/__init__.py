"""Fused attention and its gradient: flash, efficient and cuDNN on a GPU, and flash on a CPU."""
