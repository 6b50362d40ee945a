"""What the oracle knows of each family of operators."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from repro.oracle.contraction import Contraction
from repro.oracle.lazy import Evaluation, Lazy
from repro.records import Args, Call, Cut

Results = Sequence[Lazy | None]  # None for a result that holds no defined values
Formula = Callable[[Args, Evaluation], Results]
Definition = Callable[[str, Args, Evaluation], Results]  # it gets the family's name


def _nothing(call: Call) -> None:
    return None


@dataclass(frozen=True)
class Reference:
    """The right results come from the first of ``sums``, ``definition`` and ``function`` that applies."""

    sums: Callable[[Call], Contraction | None] = _nothing  # for a convolution or a matrix product
    definition: Definition | None = None
    where: Callable[[Args], bool] = lambda args: True  # the calls that the definition is for
    # It gets float64 tensors. The default is the operator itself, with the judged kernels replaced.
    function: Callable[[Call], Any] | None = None
    on_cpu: bool = False  # the function needs its tensors there
    temporaries: float = 1  # the largest tensor that the function makes, relative to the call's largest
    cut: Callable[[Call], Cut | None] = _nothing  # the slabs on which the function can run
    suggested_cut: Callable[[Call], Cut | None] = _nothing  # the same from outside, so it is tested first
    judged: Collection[str] | None = None  # the families whose kernels must not run; by default the call's
    # How often a fair kernel rounds one value to the result's dtype. 0 if it only moves values.
    roundings: float | Callable[[Call], float] = 2
    wide_scalars: bool = False  # no fair kernel rounds a scalar to less than float32
    unchecked: Callable[[Call], str | None] = _nothing  # why a call cannot be judged
    # Views of the outputs' defined values. None stands for an output that holds none.
    comparable: Callable[[Call, Sequence[Any]], Sequence[Any]] = lambda call, outputs: outputs

    def roundings_of(self, call: Call) -> float:
        return self.roundings(call) if callable(self.roundings) else self.roundings


references: dict[str, Reference] = {}


def describe(*families: str, **fields: Any) -> None:
    """Set fields of these families' references."""
    references.update({name: replace(references.get(name, Reference()), **fields) for name in families})


def defines(*families: str, **fields: Any) -> Callable[[Definition], Definition]:
    def add(definition: Definition) -> Definition:
        describe(*families, definition=definition, **fields)
        return definition

    return add
