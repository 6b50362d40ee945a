"""CUDA sources that NVRTC compiles at run time."""
