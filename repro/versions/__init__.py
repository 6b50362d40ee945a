"""Other versions of cuDNN, NVRTC and nvcc, run side by side in child processes."""
