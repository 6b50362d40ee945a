"""Dataclasses to JSON values and back. Decoding is strict, and its errors name the field.

pydantic does the decoding, and is imported only then. Encoding needs no library, so a guard, an audit and a
child process in another environment can all write records.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from functools import cache, partial, reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

T = TypeVar("T")
Form = TypeVar("Form")

# For `dataclasses.field(metadata=...)`: the field is written only where it differs from its default.
OMIT_DEFAULT = {"omit_default": True}
# JSON has no such numbers, so they are written as text. The same words as real text become {"text": "nan"}.
_NON_FINITE = ("nan", "inf", "-inf")


class RecordError(ValueError):
    """A record, or the file that holds it, is not valid."""

    def __init__(self, problem: str, field: str = "") -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.problem, self.field = problem, field


@contextmanager
def within(parent: str) -> Iterator[None]:
    """Put ``parent`` in front of the field's path, in any ``RecordError`` that the block raises."""
    try:
        yield
    except RecordError as error:
        raise RecordError(error.problem, _join(parent, error.field)) from None


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest known one, or all of them."""
    names = list(known)
    if nearest := difflib.get_close_matches(word, names, n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"expected one of {', '.join(names)}"


class _UnknownFields(RecordError):
    def __init__(self, unknown: list[str], known: list[str]) -> None:
        super().__init__(f"unknown field; {suggestion(unknown[0], known)}", unknown[0])
        self.count = len(unknown)


# For each class that is stored as another: that other class, and the functions to it and from it.
_CONVERSIONS: dict[type, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {}


def stored_as(cls: type[T], form: type[Form], write: Callable[[T], Form], read: Callable[[Form], T]) -> None:
    """Store every ``cls`` as a ``form``, so that the class can change while its files stay the same.

    A value is written as ``write(value)``, and a file is decoded as a ``form`` and then given to ``read``.
    A ``RecordError`` that ``read`` raises gets the path of the field in front.
    """
    _CONVERSIONS[cls] = form, write, read
    _adapter.cache_clear()


def encode(value: Any) -> Any:
    """``value`` in JSON's types."""
    if type(value) in _CONVERSIONS:
        _, write, _ = _CONVERSIONS[type(value)]
        return encode(write(value))
    if dataclasses.is_dataclass(value):
        fields = ((f, getattr(value, f.name)) for f in dataclasses.fields(value))
        return {f.name: encode(item) for f, item in fields if not _is_omitted(f, item)}
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, Mapping):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [encode(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return {"text": value} if value in _NON_FINITE else value


def _is_omitted(field: dataclasses.Field[Any], value: Any) -> bool:
    return (field.default is None or "omit_default" in field.metadata) and value == field.default


def decode(kind: type[T], data: Any) -> T:
    """Build a ``kind`` from JSON values. The data never chooses which class is built."""
    from pydantic import ValidationError

    try:
        return _adapter(kind).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as failure:
        # Each member of a union reports an error. The one that was meant is the one that got furthest.
        error = min(failure.errors(), key=lambda e: (-len(e["loc"]), getattr(_cause(e), "count", 0)))
    path = reduce(lambda p, key: f"{p}[{key}]" if isinstance(key, int) else _join(p, key), error["loc"], "")
    if isinstance(cause := _cause(error), RecordError):
        raise RecordError(cause.problem, _join(path, cause.field))
    if error["type"] == "missing":
        raise RecordError("is missing", path)
    expected = {"tuple_type": "a list", "dict_type": "an object"}.get(error["type"])
    problem = f"expected {expected}" if expected else error["msg"].replace("Input should be", "expected")
    raise RecordError(f"{problem}, got {reprlib.repr(error['input'])}", path)


def _cause(error: Any) -> Exception | None:
    return error.get("ctx", {}).get("error")


@cache
def _adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(_annotated(kind))


def _annotated(kind: Any) -> Any:
    """``kind`` with the pydantic annotations that read it from what ``encode`` wrote.

    pydantic's strict mode cannot be used as a whole: from Python values it refuses a list for a tuple, and
    its JSON parser refuses the surrogates that stand for the bytes of a file name that is not UTF-8.
    """
    from pydantic import AfterValidator, BeforeValidator, Field, Strict, Tag
    from typing_extensions import NotRequired, TypedDict

    origin, members = get_origin(kind), get_args(kind)
    if kind in _CONVERSIONS:
        form, _, read = _CONVERSIONS[kind]
        return Annotated[_annotated(form), AfterValidator(lambda stored: read(stored))]
    if kind in (bool, int, float, str):
        return Annotated[kind, Strict(), BeforeValidator(partial(_scalar, kind))]
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        hints = get_type_hints(kind)
        fields = {f.name: _annotated(hints[f.name]) for f in dataclasses.fields(kind)}
        fields |= {f.name: NotRequired[fields[f.name]] for f in dataclasses.fields(kind) if _has_default(f)}
        known = BeforeValidator(partial(_refuse_unknown, list(fields)))
        document = TypedDict("document", fields)  # type: ignore[misc]
        return Annotated[document, known, AfterValidator(lambda given: kind(**given))]
    if origin in (Union, UnionType) and NoneType in members:
        return _annotated(Union[tuple(m for m in members if m is not NoneType)]) | None  # noqa: UP007
    if origin in (Union, UnionType):
        # float and str are tried last, since they would also accept an int and an enum's value.
        ordered = sorted(members, key=lambda member: {float: 1, str: 2}.get(member, 0))
        unnamed = tuple(Annotated[_annotated(member), Tag("")] for member in ordered)  # in an error's path
        return Annotated[Union[unnamed], Field(union_mode="left_to_right")]  # noqa: UP007
    if origin in (None, Literal):
        return kind
    collection = origin[tuple(map(_annotated, members))]
    return Annotated[collection, Field(fail_fast=True)] if origin in (tuple, list) else collection


def _has_default(field: dataclasses.Field[Any]) -> bool:
    return field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING


def _scalar(kind: type, data: Any) -> Any:
    """Undo what ``encode`` does to a number that is not finite, and to text that spells one."""
    if kind is float and data in _NON_FINITE:
        return float(data)
    return data["text"] if kind is str and isinstance(data, dict) and list(data) == ["text"] else data


def _refuse_unknown(known: list[str], data: Any) -> Any:
    if isinstance(data, dict) and (unknown := [name for name in data if name not in known]):
        raise _UnknownFields(unknown, known)
    return data


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child
