"""Scripts that repeat one call with only torch, and the values that they may need."""
