"""Dataclasses to JSON values and back. Decoding is strict, and its errors name the field.

pydantic does the decoding, and is imported only then. Encoding needs no library, so a guard, an audit and a
child process in another environment can all write records.
"""

from __future__ import annotations

import dataclasses
import difflib
import math
import reprlib
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cache, partial, reduce
from typing import Any, TypeVar

T = TypeVar("T")

# For `dataclasses.field(metadata=...)`: the field is written only where it differs from its default.
OMIT_DEFAULT = {"omit_default": True}
# JSON has no such numbers, so they are written as text. The same words as real text become {"text": "nan"}.
_NON_FINITE = ("nan", "inf", "-inf")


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


class _UnknownFields(RecordError):
    def __init__(self, unknown: list[str], known: list[str]) -> None:
        super().__init__(f"unknown field; {suggestion(unknown[0], known)}", unknown[0])
        self.count = len(unknown)


def encode(value: Any) -> Any:
    """``value`` in JSON's types."""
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
    """The ``kind`` that ``data`` encodes. Only ``kind`` decides what is built, never the data."""
    from pydantic import ValidationError

    try:
        return _validator(kind).validate_python(data)  # type: ignore[arg-type]
    except ValidationError as failure:
        # Each member of a union reports an error. The one that was meant is the one that got furthest.
        error = min(failure.errors(), key=lambda e: (-len(e["loc"]), getattr(_cause(e), "count", 0)))
    path = reduce(lambda p, key: f"{p}[{key}]" if isinstance(key, int) else _join(p, key), error["loc"], "")
    if isinstance(cause := _cause(error), RecordError):
        raise cause.within(path)
    if error["type"] == "missing":
        raise RecordError("is missing", path)
    expected = {"tuple_type": "a list", "dataclass_type": "an object"}.get(error["type"])
    problem = f"expected {expected}" if expected else error["msg"].replace("Input should be", "expected")
    raise RecordError(f"{problem}, got {reprlib.repr(error['input'])}", path)


def _cause(error: Any) -> Exception | None:
    return error.get("ctx", {}).get("error")


@cache
def _validator(kind: Any) -> Any:
    from pydantic import TypeAdapter
    from pydantic_core import SchemaValidator

    return SchemaValidator(_strict(TypeAdapter(kind).core_schema))


def _strict(schema: Any) -> Any:
    """pydantic's schema with no conversion between scalars. Its own strict mode would refuse lists too."""
    from pydantic_core.core_schema import no_info_before_validator_function as before

    if isinstance(schema, list):
        return [_strict(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("type") == "union":  # str and float go last, since they would take an enum and an int
        choices = sorted(schema["choices"], key=lambda each: {"float": 1, "str": 2}.get(each["type"], 0))
        return {**schema, "mode": "left_to_right", "choices": [(_strict(each), "") for each in choices]}
    schema = {key: _strict(value) for key, value in schema.items()}
    match schema.get("type"):
        case "bool" | "int":
            return {**schema, "strict": True}
        case "float":
            return before(lambda x: float(x) if x in _NON_FINITE else x, {**schema, "strict": True})
        case "str":
            return before(_unescaped, {**schema, "strict": True})
        case "tuple" | "list":
            return {**schema, "fail_fast": True}
        case "dataclass-args":
            return before(partial(_refuse_unknown, [field["name"] for field in schema["fields"]]), schema)
    return schema


def _unescaped(data: Any) -> Any:
    return data["text"] if isinstance(data, dict) and list(data) == ["text"] else data


def _refuse_unknown(known: list[str], data: Any) -> Any:
    if isinstance(data, dict) and (unknown := [name for name in data if name not in known]):
        raise _UnknownFields(unknown, known)
    return data


def _join(parent: str, child: str) -> str:
    return f"{parent}.{child}" if parent and child else parent or child
