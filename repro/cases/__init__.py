"""The catalogue of faults, and the child processes that run them."""
