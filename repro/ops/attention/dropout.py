"""The random state of attention that runs in slabs, so that its gradient drops the scores that it dropped.

Each slab of the forward pass draws from the generator in turn, and the call returns the first one's state.
The backward pass runs the same slabs in the same order, and moves that state on as the generator did.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from repro.ops.attention.rules import FLASH, kernel_of
from repro.records import Args, signature

_FLASH_DRAWS = 32  # of each head, whatever its size
_ALIGNMENT = 4  # of the generator's offset


class RandomState:
    def __init__(self, name: str) -> None:
        self._name, self._drawn = name, 0

    def run(self, slab: Args) -> Sequence[Any]:
        """torch's kernel on the next slab."""
        batch, heads, queries, _ = slab.query.shape
        per_head = _FLASH_DRAWS if kernel_of(self._name) == FLASH else queries * slab.key.shape[2]
        draws = batch * heads * per_head
        draws += -draws % _ALIGNMENT
        results = self._backward(slab) if "grad_output" in slab else self._forward(slab, draws)
        self._drawn += draws
        return results

    def _forward(self, slab: Args, draws: int) -> Sequence[Any]:
        if not slab.query.is_cuda or torch.cuda.is_current_stream_capturing():
            return signature.of(self._name)(slab)  # type: ignore[no-any-return]
        generator = torch.cuda.default_generators[slab.query.get_device()]
        before = generator.get_offset()
        results: Sequence[Any] = signature.of(self._name)(slab)
        if (drawn := generator.get_offset() - before) != draws:
            raise RuntimeError(
                f"a slab of {self._name} moved the generator by {drawn:,}, not by {draws:,}, so its gradient "
                "could not drop the same scores. Another thread may be drawing random numbers on this GPU"
            )
        return results

    def _backward(self, slab: Args) -> Sequence[Any]:
        if kernel_of(self._name) == FLASH:  # its first tensor holds the seed and the offset
            state = slab.philox_seed.view(torch.int64).clone()
            state[1:] += self._drawn
            slab = slab.but(philox_seed=state.view(slab.philox_seed.dtype))
        else:
            slab = slab.but(philox_offset=slab.philox_offset + self._drawn)
        return signature.of(self._name)(slab)  # type: ignore[no-any-return]
