"""``repro.Operator`` and ``repro.register``: a user's own operation. docs/own-operation.md describes them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from repro.oracle import table
from repro.records import Args, Call, Cut, Sketch, signature
from repro.records.calls import family
from repro.runtime.draws import Draw, Draws, by_name
from repro.runtime.labels import labelled
from repro.runtime.operation import Operation, add
from repro.runtime.rules import size_rule
from repro.runtime.splitter import Splitter


class Operator:
    """Give ``operators`` and ``cut``, and large calls are split. All else is optional."""

    operators: Sequence[str] = ()  # such as "mylib::scale"; in-place and ``out=`` forms come with it

    def cut(self, call: Call) -> Cut | None:
        """Along which axes the kernel can run on slabs. The tensors may be descriptions."""
        return None

    def reference(self, call: Call) -> Any:
        """The right result, for float64 tensors on the CPU."""
        raise NotImplementedError

    def prepare(self, call: Call, seed: int) -> None:
        """Make random inputs valid, in place: indices in range, for one."""

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        """Small random sizes and options, for hunts."""
        raise NotImplementedError

    def example(self, sketch: Sketch) -> Args:
        """The described arguments of the call that has them."""
        raise NotImplementedError

    def sketch(self, draw: Draw, like: str, gpu: bool, rank: int = 0) -> Sketch:
        """For ``draw``: one of the operators, a floating-point dtype, a layout, and ``rank`` small sizes."""
        return draw.sketch(rank)


def register(operator: Operator) -> Operator:
    """The guard, the audit, the hunt and the cases then know the operator."""
    if not isinstance(operator, Operator):
        raise TypeError(f"expected an instance of repro.Operator, got {operator!r}")
    if missing := [name for name in operator.operators if "::" not in name or not signature.forms_of(name)]:
        raise ValueError(f"torch has no operator {missing[0]}; expected a name such as 'mylib::scale'")

    def gives(method: str) -> bool:
        return getattr(type(operator), method) is not getattr(Operator, method)

    def results(call: Call) -> int:
        return cut.result_elements(call.args) if (cut := operator.cut(call)) else 0

    def sketch(draw: Draw) -> Sketch:
        return operator.draw(draw, draw.like, draw.gpu)

    names, rule = operator.operators, size_rule(type(operator).__name__.lower(), results)
    draws = Draws(by_name(*names), sketch, operator.example, results=results) if gives("draw") else None
    add(Operation(names, [rule], Splitter(labelled(operator.cut)), draws=draws, prepare=operator.prepare))
    # With no reference of its own, its kernel for the CPU judges that for a GPU.
    known = {"function": operator.reference} if gives("reference") else {}
    table.describe(*map(family, operator.operators), **known, on_cpu=True, suggested_cut=operator.cut)
    return operator
