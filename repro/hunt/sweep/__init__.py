"""``repro hunt --sweep``: fixed calls past every limit, by which an operator is known to be safe."""
