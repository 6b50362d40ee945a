"""A torch operator's schema, read as arguments by name."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.oracle.interpreter import family
from repro.records import Args

# aten's other spellings of the names that a Call has fields for.
_RENAMED = {"self": "input", "grad_out": "grad_output", "grad_out_": "grad_output"}


class Signature:
    def __init__(self, operator: Any) -> None:
        self.operator = operator
        self.arguments = operator._schema.arguments
        own = [each.name for each in self.arguments]
        self.names = [name if _RENAMED.get(name) in own else _RENAMED.get(name, name) for name in own]
        self.types = {
            name: str(each.real_type) for name, each in zip(self.names, self.arguments, strict=True)
        }
        pairs = list(zip(self.names, self.arguments, strict=True))
        self.outs = [name for name, each in pairs if each.is_out]
        self.updated = [name for name, each in pairs if each.is_write and not each.is_out]
        self.defaults = {name: each.default_value for name, each in pairs if each.has_default_value()}
        self._positional = [name for name, each in pairs if not each.kwarg_only]
        self._keywords = {name: each.name for name, each in pairs if each.kwarg_only}
        self._tensors = [name for name, kind in self.types.items() if kind == "Tensor"]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Args:
        given = self.defaults | dict(zip(self.names, args, strict=False))
        given |= {
            name: kwargs[each.name]
            for name, each in zip(self.names, self.arguments, strict=True)
            if each.name in kwargs
        }
        return Args({name: given.get(name) for name in self.names})

    def spread(self, args: Args) -> tuple[list[Any], dict[str, Any]]:
        """The inverse of ``bind``."""
        values = self.defaults | args
        for name in self._tensors:
            if isinstance(values.get(name), int | float | complex):
                values[name] = _as_tensor(values[name], [values.get(each) for each in self._tensors])
        return [values.get(name) for name in self._positional], {
            own: values.get(name) for name, own in self._keywords.items()
        }

    def __call__(self, args: Args) -> Any:
        positional, keywords = self.spread(args)
        return self.operator(*positional, **keywords)

    @functools.cached_property
    def functional(self) -> Signature | None:
        """The form that returns new tensors, where this one writes ``out=`` or changes its input."""
        in_place = self.updated and self.operator._schema.name.endswith("_")
        return self._form(with_outs=False) if self.outs or in_place else self

    @functools.cached_property
    def with_outs(self) -> Signature | None:
        return self._form(with_outs=True)

    def _form(self, with_outs: bool) -> Signature | None:
        def inputs(form: Signature) -> list[tuple[str, str]]:
            return [(name, kind) for name, kind in form.types.items() if name not in form.outs]

        forms = forms_of(f"{self.operator.namespace}::{family(self.operator)}", in_place=False)
        return next((x for x in forms if bool(x.outs) == with_outs and inputs(x) == inputs(self)), None)


def forms_of(packet: str, in_place: bool = True) -> list[Signature]:
    """Every overload of an operator such as "aten::cumsum" that this torch's dispatcher has."""
    namespace, _, name = packet.partition("::")
    packets = [
        getattr(getattr(torch.ops, namespace), each, None) for each in (name, f"{name}_")[: 1 + in_place]
    ]
    operators = [getattr(each, overload) for each in filter(None, packets) for overload in each.overloads()]
    return [of(each.name()) for each in operators if torch._C._dispatch_has_kernel(each.name())]


def has_kernel(overload: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(overload, key) for key in keys)


def _as_tensor(number: complex, beside: Sequence[Any]) -> Tensor:
    """A Python number in a tensor's place, which promotes as the number does."""
    exact = torch.tensor(
        number, dtype={float: torch.float64, complex: torch.complex128}.get(type(number)), device="cpu"
    )
    other = next((x for x in beside if isinstance(x, Tensor)), exact)
    dtype = torch.result_type(other, number)
    return exact if torch.result_type(other, exact) == dtype else exact.to(dtype)


def name_of(overload: str) -> str:
    """From the dispatcher's "aten::mm.out" to a ``Call.op``, "aten.mm.out"."""
    return overload.replace("::", ".")


@functools.cache
def of(name: str) -> Signature:
    """Of an operator such as "aten.mm", "aten.mm.out" or "aten::mm.out"."""
    namespace, packet, overload, *_ = (*name_of(name).split("."), "default")
    operator = getattr(getattr(getattr(torch.ops, namespace), packet, None), overload, None)
    if not isinstance(operator, torch._ops.OpOverload):
        raise ValueError(f"torch has no operator {name}; name a module that defines it in REPRO_OPERATIONS")
    return Signature(operator)


_NO_VALUES = (
    "empty",
    "new_empty",
    "resize",
    "set",
    "record_stream",
    "lift",
    "_unsafe_view",
    "_efficientzero",
)


@functools.cache
def computes(overload: str) -> bool:
    """Whether an operator gives tensors new values. Views and allocations do not."""
    packet, _, form = overload.partition(".")
    schema = torch._C._get_schema(packet, form)
    namespace, _, name = packet.partition("::")
    if namespace == "aten" and name.startswith(_NO_VALUES):
        return False
    fresh = any("Tensor" in str(each.type) and each.alias_info is None for each in schema.returns)
    return fresh or schema.is_mutable
