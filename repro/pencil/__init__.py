"""A 3-D array split into pencils over a 2-D grid of processes: transposes and halos at any size."""

from repro.pencil.autotuner import autotune
from repro.pencil.decomposition import Decomposition
from repro.pencil.transports import BACKENDS

__all__ = ["BACKENDS", "Decomposition", "autotune"]
