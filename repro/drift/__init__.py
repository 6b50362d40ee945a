"""Comparing two records: where the runs part, and why. It needs no torch."""
