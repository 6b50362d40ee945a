"""Following every call of a run: the first NaN, and the fingerprints of a record."""
