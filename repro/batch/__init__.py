"""Notebooks in batch, across GPUs and parameter grids, and one report from their results."""
