"""Padding: constant, replicate and reflect."""
