"""How much of a GPU's memory this process can still use."""

from __future__ import annotations

import torch


def free_gpu_bytes(device: torch.device | str) -> int:
    """What the driver has left, and what torch's allocator holds unused."""
    free = torch.cuda.mem_get_info(device)[0]  # first, since it starts CUDA
    statistics = torch.cuda.memory.memory_stats_as_nested_dict(device)  # memory_reserved() takes far longer
    cached = statistics["reserved_bytes"]["all"]["current"] - statistics["allocated_bytes"]["all"]["current"]
    return int(free + cached)
