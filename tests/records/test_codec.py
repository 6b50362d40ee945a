"""Records keep their exact values through JSON, and a wrong value is named."""

import json
import math
import subprocess
import sys
from dataclasses import dataclass, field
from enum import Enum

import pytest

from repro.records import Case, Measurement, RecordError, TensorSpec
from repro.records.codec import OMIT_DEFAULT, decode, encode, stored_as
from tests.commands import environment

Scalar = str | float | TensorSpec | bool | int | None  # in an order that would mislead a plain search


class Known(str, Enum):
    CONV = "conv"


@dataclass(frozen=True)
class Anything:
    value: Scalar | tuple[Scalar, ...]
    op: str | Known = "mine"
    extras: tuple[int, ...] = field(default=(), metadata=OMIT_DEFAULT)


def through_json(record):
    return decode(type(record), json.loads(json.dumps(encode(record), allow_nan=False)))


SCALARS = (True, False, 0, 1, 2**70, 1.0, -0.0, 1e-5, math.inf, -math.inf, math.nan, None)
SCALARS += ("", "1", "inf", "nan", "\udc80", TensorSpec.dense((2, 3), "float16"))


@pytest.mark.parametrize("value", [*SCALARS, (), SCALARS], ids=ascii)
def test_a_union_keeps_the_type_of_its_value(value):
    assert repr(through_json(Anything(value))) == repr(Anything(value))


def test_an_enum_comes_before_text():
    assert through_json(Anything(0, Known.CONV)).op is Known.CONV
    assert through_json(Anything(0, "softmax")).op == "softmax"


def test_a_default_is_left_out_on_request():
    assert encode(Anything(None)) == {"value": None, "op": "mine"}
    assert through_json(Anything(None, extras=(1,))).extras == (1,)


def test_a_number_may_be_whole_or_infinite():
    for stored, value in ((2, 2.0), ("-inf", -math.inf)):
        found = decode(Measurement, {"group": "g", "label": "nan", "value": stored, "unit": "ms"})
        assert repr(found) == repr(Measurement("g", "nan", value, "ms"))


PENCIL = {"kind": "pencil", "shape": [1, 2, 3], "ranks": 2}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": 1}, "model: expected a valid boolean, got 1"),
        ({"title": 7}, "title: expected a valid string, got 7"),
        ({"device": "gpu"}, "device: expected 'cuda' or 'cpu', got 'gpu'"),
        ({"trigger": []}, "trigger: expected an object, got []"),
        ({"trigger": {}}, "trigger.call: is missing"),
        ({"trigger": {"cal": {}}}, "trigger.cal: unknown field; did you mean 'call'?"),
        ({"trigger": {**PENCIL, "rank": 2}}, "trigger.rank: unknown field; did you mean 'ranks'?"),
        ({"trigger": {**PENCIL, "ranks": 0}}, "trigger.ranks: expected 1 to 64, got 0"),
        ({"trigger": {**PENCIL, "ranks": True}}, "trigger.ranks: expected a valid integer, got True"),
        ({"trigger": {**PENCIL, "ranks": "2"}}, "trigger.ranks: expected a valid integer, got '2'"),
        ({"trigger": {**PENCIL, "shape": "123"}}, "trigger.shape: expected a list, got '123'"),
        (
            {"trigger": {**PENCIL, "shape": [1, 2.0, 3]}},
            "trigger.shape[1]: expected a valid integer, got 2.0",
        ),
        ({"trigger": {**PENCIL, "shape": [1, 2]}}, "trigger.shape[2]: is missing"),
    ],
)
def test_an_error_names_the_field(fields, message):
    with pytest.raises(RecordError) as caught:
        decode(Case, {"name": "n", "title": "t", **fields})
    assert str(caught.value) == message


class Span:
    """A class that is no dataclass, and whose fields are not those of its files."""

    def __init__(self, start, length):
        if length < 0:
            raise RecordError("is before the start", "end")
        self.start, self.length = start, length

    def __eq__(self, other):
        return isinstance(other, Span) and vars(self) == vars(other)


@dataclass(frozen=True)
class StoredSpan:
    start: int
    end: float


stored_as(
    Span,
    StoredSpan,
    write=lambda span: StoredSpan(span.start, span.start + span.length),
    read=lambda stored: Span(stored.start, stored.end - stored.start),
)


@dataclass(frozen=True)
class Spans:
    one: Span
    maybe: Span | None = None
    mixed: tuple[TensorSpec | Span | int, ...] = ()
    named: dict[str, Span] | None = None


def test_a_class_is_stored_in_its_registered_form_wherever_it_appears():
    span, stored = Span(2, math.inf), {"start": 2, "end": "inf"}
    spans = Spans(span, span, (1, span), {"a": span})
    assert encode(spans) == {"one": stored, "maybe": stored, "mixed": [1, stored], "named": {"a": stored}}
    assert through_json(spans) == spans
    assert through_json(span) == span
    assert decode(Spans, {"one": stored, "maybe": None}) == Spans(span)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"start": 2, "end": 1}, "maybe.end: is before the start"),
        ({"start": 2, "ende": 3}, "maybe.ende: unknown field; did you mean 'end'?"),
        ({"start": 2}, "maybe.end: is missing"),
    ],
)
def test_an_error_in_a_registered_form_names_the_stored_field(stored, message):
    with pytest.raises(RecordError) as caught:
        decode(Spans, {"one": {"start": 0, "end": 0}, "maybe": stored})
    assert str(caught.value) == message


def test_writing_needs_no_pydantic():
    code = "import sys, repro.records as r; r.dumps(r.Case('c', 't')); assert 'pydantic' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=environment(), check=True)
