"""Chains of eager calls, and the kernels that are made for them. docs/architecture.md has the design."""
