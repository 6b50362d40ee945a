"""YAML with every scalar kept as text, and with limits on its size. For grid files and for list values."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from typing import Any

import yaml

MAX_DEPTH = 16
MAX_VALUES = 100_000

_NULLS = ("", "~", "null", "Null", "NULL")
_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # libyaml is many times faster


class Refused(ValueError):
    """The text is valid YAML, but passes a limit or uses a feature that is not supported."""


def load(text: str, max_values: int = MAX_VALUES) -> Any:
    """Lists, dicts, text, and None for a null. It stops at the first limit that is passed."""
    events = _within_limits(yaml.parse(text, _PARSER), max_values)
    documents = [_value(event, events) for event in events if isinstance(event, yaml.NodeEvent)]
    documents = [document for document in documents if document is not None]
    if len(documents) > 1:
        raise Refused("it holds several documents (---); expected one")
    return documents[0] if documents else None


def _within_limits(events: Iterator[yaml.Event], max_values: int) -> Iterator[yaml.Event]:
    depth = values = 0
    for event in events:
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        values += isinstance(event, yaml.NodeEvent)
        if isinstance(event, yaml.AliasEvent):  # nested ones grow exponentially
            raise Refused("it has an alias (*name); write the values out")
        if depth > MAX_DEPTH:
            raise Refused(f"it is nested more than {MAX_DEPTH} deep")
        if values > max_values:
            raise Refused(f"it holds more than {max_values:,} values")
        yield event


def _value(first: yaml.Event, events: Iterator[yaml.Event]) -> Any:
    if isinstance(first, yaml.ScalarEvent):
        return None if first.value in _NULLS and not first.style else first.value
    items = []
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        items.append(_value(event, events))
    if isinstance(first, yaml.SequenceStartEvent):
        return items
    mapping = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        if not isinstance(key, str):
            raise Refused(f"it has the key {reprlib.repr(key)}; expected a name")
        if key in mapping:
            raise Refused(f"{key!r} is given twice")
        mapping[key] = value
    return mapping
