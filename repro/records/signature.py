"""A torch operator's schema, read as arguments by name. Unlike its neighbours, it imports torch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import OpOverload, is_defined, schema_of, tree_leaves, tree_map_only
from repro.records.arguments import Args, TensorSpec
from repro.records.calls import Call, family
from repro.records.functions import FUNCTIONS, function_name

# A call has one name for the first tensor, and one for an incoming gradient.
_RENAMED = {"self": "input", "grad_out": "grad_output", "grad_out_": "grad_output"}


class Signature:
    def __init__(self, operator: Any) -> None:
        self.operator, self.schema = operator, schema_of(operator)
        self.op, self.arguments = name_of(operator.name()), self.schema.arguments
        own = [each.name for each in self.arguments]
        self.names = [name if _RENAMED.get(name) in own else _RENAMED.get(name, name) for name in own]
        self._names = dict(zip(own, self.names, strict=True))  # from the schema's names to a call's
        pairs = list(zip(self.names, self.arguments, strict=True))
        self.types = {name: str(each.real_type) for name, each in pairs}
        self.outs = [name for name, each in pairs if each.is_out]
        self.updated = [name for name, each in pairs if each.is_write and not each.is_out]
        self.defaults = {name: each.default_value for name, each in pairs if each.has_default_value()}
        self.numbers = {name for name, kind in self.types.items() if "int" not in kind.lower()}  # no sizes
        self._positional = [name for name, each in pairs if not each.kwarg_only]
        self._keywords = {name: each.name for name, each in pairs if each.kwarg_only}
        self._tensors = [name for name, kind in self.types.items() if kind == "Tensor"]

    def bind(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Args:
        given = self.defaults | dict(zip(self.names, args, strict=False))
        given |= {self._names[own]: value for own, value in kwargs.items() if own in self._names}
        return Args({name: given.get(name) for name in self.names})

    def spread(self, args: Args) -> tuple[list[Any], dict[str, Any]]:
        """The inverse of ``bind``."""
        values = self.defaults | args
        for name in self._tensors:
            if isinstance(values.get(name), int | float | complex):
                values[name] = _as_tensor(values[name], [values.get(each) for each in self._tensors])
        keywords = {own: values.get(name) for name, own in self._keywords.items()}
        return [values.get(name) for name in self._positional], keywords

    def __call__(self, args: Args) -> Any:
        positional, keywords = self.spread(args)
        return self.operator(*positional, **keywords)

    @functools.cached_property
    def functional(self) -> Signature | None:
        """The form that returns new tensors, where this one writes ``out=`` or changes its input."""
        in_place = self.updated and self.schema.name.endswith("_")
        return self._form(with_outs=False) if self.outs or in_place else self

    @functools.cached_property
    def with_outs(self) -> Signature | None:
        return self._form(with_outs=True)

    def _form(self, with_outs: bool) -> Signature | None:
        def inputs(form: Signature) -> list[tuple[str, str]]:
            return [(name, kind) for name, kind in form.types.items() if name not in form.outs]

        forms = forms_of(f"{self.operator.namespace}::{family(self.op).rpartition('.')[2]}", in_place=False)
        return next((x for x in forms if bool(x.outs) == with_outs and inputs(x) == inputs(self)), None)


def forms_of(packet: str, in_place: bool = True) -> list[Signature]:
    """Every overload that this torch's dispatcher has of an operator such as "cumsum" or "mylib::scale"."""
    namespace, _, name = qualified(packet).partition(".")
    names = [name, f"{name}_"] if in_place else [name]
    packets = [getattr(getattr(torch.ops, namespace), each, None) for each in names]
    operators = [getattr(each, overload) for each in filter(None, packets) for overload in each.overloads()]
    return [of(each.name()) for each in operators if is_defined(each.name())]


def forms(*packets: str) -> list[str]:
    """The ``op`` of every overload of these operators, the in-place and ``out=`` ones too."""
    return [form.op for packet in packets for form in forms_of(packet)]


def qualified(packet: str) -> str:
    return name_of(packet) if "::" in packet else f"aten.{packet}"


def _as_tensor(number: complex, beside: Sequence[Any]) -> Tensor:
    """A Python number in a tensor's place, which promotes as the number does."""
    widest = {float: torch.float64, complex: torch.complex128}.get(type(number))
    exact = torch.tensor(number, dtype=widest, device="cpu")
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
    if not isinstance(operator, OpOverload):
        raise ValueError(f"torch has no operator {name}; name a module that defines it in REPRO_OPERATIONS")
    return Signature(operator)


def completed(call: Call) -> Call:
    """With every argument of its operator. A case or a draw may leave out those that have a default."""
    if call.is_function:
        defaults = FUNCTIONS.get(function_name(call.op), {}) | {"gradient": None}
    else:
        defaults = dict.fromkeys(of(call.op).names) | of(call.op).defaults
    missing = {name: x for name, x in defaults.items() if name not in call.args}
    return Call.of(call.op, **call.args, **missing) if missing else call


def taken_from(op: str, known: Args) -> Args:
    """Those of the known arguments that the operator has."""
    return Args({name: known[name] for name in of(op).names if name in known})


def tensors_of(values: Any) -> list[Tensor]:
    """Those among a call's arguments, or in any nested lists."""
    leaves = tree_leaves(dict(values) if isinstance(values, Args) else values)
    return [x for x in leaves if isinstance(x, Tensor)]


def meta_tensor(x: Tensor | TensorSpec) -> Tensor:
    """A tensor with this layout and no memory."""
    spec = TensorSpec.of(x) if isinstance(x, Tensor) else x
    storage = torch.empty(spec.offset + spec.span, dtype=getattr(torch, spec.dtype), device="meta")
    return storage.as_strided(spec.shape, spec.strides, spec.offset)


def on_meta(args: Args) -> Args:
    return Args(tree_map_only((Tensor, TensorSpec), meta_tensor, dict(args)))


# How the names start of operators that only allocate, and of those that only rebind or mark a tensor.
_ALLOCATIONS = ("empty", "new_empty", "resize", "_efficientzero")
_BOOKKEEPING = ("set", "record_stream", "lift", "_unsafe_view")


@functools.cache
def computes(overload: str) -> bool:
    """Whether an operator gives tensors new values. Views and allocations do not."""
    schema, (namespace, _, name) = schema_of(overload), overload.partition("::")
    if namespace == "aten" and name.startswith(_ALLOCATIONS + _BOOKKEEPING):
        return False
    fresh = any("Tensor" in str(each.type) and each.alias_info is None for each in schema.returns)
    return fresh or schema.is_mutable
