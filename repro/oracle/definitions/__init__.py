"""What torch's operators compute, as formulas of lazy float64 arrays. No backend uses any of this."""

from repro.oracle.definitions import (  # noqa: F401 (they fill the table)
    attention,
    convolution,
    embedding,
    grid_sample,
    indexing,
    losses,
    moves,
    norms,
    optimizers,
    others,
    products,
    reductions,
    sorting,
    windows,
)
