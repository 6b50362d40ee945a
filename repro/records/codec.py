"""Dataclasses to JSON values and back. Decoding is strict, and its errors name the field."""

from __future__ import annotations

import dataclasses
import difflib
import math
import reprlib
import types
import typing
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cache
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_SCALARS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class RecordError(ValueError):
    """A record, or the file that holds it, is not valid."""

    def __init__(self, problem: str, field: str = "") -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.problem, self.field = problem, field

    def within(self, parent: str) -> RecordError:
        """The same error, named from one level further out."""
        return RecordError(self.problem, _join(parent, self.field))


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    names = list(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"expected one of {', '.join(names)}"


def encode(value: Any) -> Any:
    """``value`` in JSON's types. JSON has no NaN or infinity, so those become text."""
    if dataclasses.is_dataclass(value):
        fields = ((f, getattr(value, f.name)) for f in dataclasses.fields(value))
        return {f.name: encode(v) for f, v in fields if v is not None or f.default is not None}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value


def decode(kind: type[T], data: Any) -> T:
    """The ``kind`` that ``data`` encodes. Only ``kind`` decides what is built, never the data."""
    return typing.cast(T, _decode(kind, data, ""))


def _decode(kind: Any, data: Any, field: str) -> Any:
    origin, args = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return _decode_union(args, data, field)
    if origin in (tuple, list):
        return origin(_decode_items(origin, args, data, field))
    if origin in (dict, Mapping):
        _expect(isinstance(data, dict), "an object", data, field)
        return {key: _decode(args[1], item, _join(field, key)) for key, item in data.items()}
    if origin is Literal:
        return _choose({choice: choice for choice in args}, data, field)
    if dataclasses.is_dataclass(kind):
        return _decode_record(kind, data, field)
    if issubclass(kind, Enum):
        return _choose({member.value: member for member in kind}, data, field)
    if kind is float and (type(data) is int or data in ("nan", "inf", "-inf")):
        return float(str(data))
    _expect(type(data) is kind, _SCALARS[kind], data, field)
    return data


def _decode_union(options: tuple[Any, ...], data: Any, field: str) -> Any:
    if data is None and type(None) in options:
        return None
    kinds = [option for option in options if option is not type(None)]
    if len(kinds) > 1:  # records in a union say which they are in a field called "kind"
        _expect(isinstance(data, dict), "an object", data, field)
        tag = data.get("kind", kinds[0].kind)
        kinds = [_choose({kind.kind: kind for kind in kinds}, tag, _join(field, "kind"))]
    return _decode(kinds[0], data, field)


def _decode_items(origin: type, args: tuple[Any, ...], data: Any, field: str) -> list[Any]:
    _expect(isinstance(data, list), "a list", data, field)
    if origin is list or args[-1] is Ellipsis:
        args = args[:1] * len(data)
    _expect(len(data) == len(args), f"a list of {len(args)}", data, field)
    return [_decode(args[i], item, f"{field}[{i}]") for i, item in enumerate(data)]


def _decode_record(kind: Any, data: Any, field: str) -> Any:
    _expect(isinstance(data, dict), "an object", data, field)
    hints = _hints(kind)
    for name in data:
        if name not in hints:
            raise RecordError(f"unknown field; {suggestion(name, hints)}", _join(field, name))
    for f in dataclasses.fields(kind):
        if f.name not in data and f.default is f.default_factory is dataclasses.MISSING:
            raise RecordError("is missing", _join(field, f.name))
    values = {name: _decode(hints[name], item, _join(field, name)) for name, item in data.items()}
    try:
        return kind(**values)
    except RecordError as error:
        raise error.within(field) from None


@cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {f.name: hints[f.name] for f in dataclasses.fields(kind)}


def _choose(choices: Mapping[Any, T], data: Any, field: str) -> T:
    _expect(data in list(choices), f"one of {', '.join(map(repr, choices))}", data, field)
    return choices[data]


def _expect(holds: bool, expected: str, data: Any, field: str) -> None:
    if not holds:
        raise RecordError(f"expected {expected}, got {reprlib.repr(data)}", field)


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child
