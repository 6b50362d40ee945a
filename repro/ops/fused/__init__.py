"""What ``fast=True`` rewrites in a compiled graph, and the operators that it puts there."""
