"""``repro hunt``: search for unknown faults, confirm them, shrink them and write them up."""
