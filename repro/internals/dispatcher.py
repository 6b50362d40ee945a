"""torch's operators, their schemas and kernels, and nested arguments."""

from __future__ import annotations

from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["tree_leaves", "tree_map_only"]
