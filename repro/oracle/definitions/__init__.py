"""What torch's operators compute, as formulas of lazy float64 arrays. No backend uses any of this."""

from repro.oracle.definitions import (  # noqa: F401 (they fill the table)
    attention,
    embedding,
    grid_sample,
    indexing,
    losses,
    moves,
    norms,
    reductions,
    sorting,
    windows,
)
from repro.oracle.definitions.table import definition_of

__all__ = ["definition_of"]
