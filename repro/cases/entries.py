"""How the catalogue writes a fault: one builder makes both its trigger and its control."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from repro.records import Argument, Call, Case, Setup, conv_call
from repro.records.case import Symptom

T = TypeVar("T")
Shape = tuple[int, ...]
Pair = tuple[Setup, Setup, str]  # the trigger, the control, and how the control differs

GUARD = "Call repro.guard() once, or start the script with `repro guard`."
_TRACKER = "https://github.com/pytorch/pytorch/issues/"
_AXES = {"batch": 0, "depth": -3, "height": -2, "width": -1}


class Fault(NamedTuple):
    title: str
    pair: Pair
    issue: int | str = ""  # a number in torch's tracker, or an address
    workaround: str = ""  # what helps without repro. It comes before the advice.
    advice: str = GUARD
    symptom: Symptom = "wrong"

    def case(self, name: str) -> Case:
        source = f"{_TRACKER}{self.issue}" if isinstance(self.issue, int) else self.issue
        advice = f"{self.workaround} Or: {self.advice}" if self.workaround else self.advice
        return Case(name, self.title, *self.pair, symptom=self.symptom, source=source, advice=advice)


def named(faults: Mapping[str, Fault]) -> tuple[Case, ...]:
    return tuple(fault.case(name) for name, fault in faults.items())


def vary(build: Callable[[T], Setup], trigger: T, control: T, difference: str = "") -> Pair:
    """``difference`` is the control's value in words. A dtype needs none."""
    return build(trigger), build(control), difference or str(control)


def smaller(build: Callable[..., Setup], shape: Shape, control: str = "", **options: Any) -> Pair:
    """The control changes one size, such as "batch 5,000". By default the first spatial size becomes 8."""
    control = control or ("depth 8" if len(shape) == 5 else "height 8")
    (axis, size), sizes = control.split(), list(shape)
    sizes[_AXES[axis]] = int(size.replace(",", ""))
    return build(shape, **options), build(tuple(sizes), **options), control


def aten(name: str, /, near: dict[str, float] | None = None, **args: Any) -> Setup:
    return Setup(Call.of(f"aten.{name}", **args), near=tuple(Argument(*x) for x in (near or {}).items()))


def conv(input: Shape, weight: Shape, dtype: str = "float32", **options: Any) -> Setup:
    return Setup(conv_call(input, weight, dtype, **options))


def large_conv(input: Shape, weight: Shape, dtype: str, control: str, **options: Any) -> Pair:
    return smaller(conv, input, control, weight=weight, dtype=dtype, **options)
