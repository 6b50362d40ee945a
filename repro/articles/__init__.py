"""What the notebooks call. Users keep copies of the notebooks, so the names that those use must stay."""
