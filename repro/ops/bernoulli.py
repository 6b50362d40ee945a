"""``bernoulli`` with a tensor of probabilities. Each slab draws from the generator in turn."""

from __future__ import annotations

from repro.ops.generic import Generic
from repro.runtime.operation import register


class Bernoulli(Generic):
    operators = ("aten::bernoulli",)

    def __init__(self) -> None:
        super().__init__()
        # The other forms call this one, or take one probability and have another kernel.
        self.overloads, self.names = ["aten::bernoulli_.Tensor"], ["aten.bernoulli_.Tensor"]


register(Bernoulli())
