"""What resampling, padding and pooling share: each output is made from a window of inputs."""
