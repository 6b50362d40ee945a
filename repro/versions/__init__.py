"""Other versions of cuDNN and NVRTC, run side by side in child processes."""
