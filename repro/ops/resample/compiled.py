"""torch.compile decomposes an interpolation into index arithmetic, with the kernel's float32 positions.

Under the guard these wrap two helpers of that decomposition, and give a long dimension float64 positions.
In the finished graph it would be too late: there the user's own arithmetic looks the same, or is shared.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.ops.resample.filters import FLOAT32_POSITIONS
from repro.runtime.planner import stack_of


def _is_long(inputs: Any, outputs: Any, device: torch.device) -> bool:
    """The sizes may be symbols."""
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # it imports sympy, which is slow

    if device.type == "meta" or not stack_of(device).has_gpu:
        return False
    return guard_or_false(outputs > 2 * FLOAT32_POSITIONS) or guard_or_false(inputs >= FLOAT32_POSITIONS + 1)


def _places(outputs: Any, device: torch.device) -> Tensor:
    return torch.arange(outputs, device=device).double()


def _source_index(theirs: Callable[..., Tensor], scale: Any, places: Tensor, align_corners: bool) -> Tensor:
    """For linear and cubic modes. ``places`` counts the outputs, and ``scale`` is the inputs for each."""
    outputs = places.shape[0]
    if _is_long(scale * outputs, outputs, places.device):
        places = _places(outputs, places.device)
    return theirs(scale, places, align_corners)


def _nearest_indices(
    theirs: Callable[..., list[Tensor]],
    input: Tensor,
    output_size: Sequence[Any],
    scales: Sequence[float | None],
    exact: bool = False,
) -> list[Tensor]:
    indices = theirs(input, output_size, scales, exact=exact)
    sides = zip(input.shape[2:], output_size, scales, strict=True)
    for dim, (inputs, outputs, scale) in enumerate(sides):
        if _is_long(inputs, outputs, input.device):
            step = 1 / scale if scale is not None and scale > 0 else inputs / outputs
            positions = (_places(outputs, input.device) + 0.5 * exact) * step
            indices[dim] = positions.long().view(indices[dim].shape)
    return indices


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_compute_source_index": _source_index,
    "_compute_upsample_nearest_indices": _nearest_indices,
}
