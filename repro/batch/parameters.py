"""Values arrive as text, and take the type that the notebook gives the parameter. So 9.10 stays 9.10."""

from __future__ import annotations

import math
import re
from typing import Any

import yaml

Text = str | list[Any] | dict[str, Any]  # as YAML gives it when it guesses no type

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number such as 0.5",
    str: "text",
    list: "a list such as 1,16,64",
    dict: "a mapping such as {a: 1}",
}


def convert(name: str, text: Text, kind: type | None) -> Any:
    try:
        return _guess(text) if kind is None else _convert(text, kind)
    except (ValueError, KeyError, yaml.YAMLError):
        raise ValueError(f"parameter {name} is {text!r}; expected {_EXPECTED[kind or str]}") from None


def _convert(text: Text, kind: type) -> Any:
    if kind in (list, dict):
        if isinstance(text, str):
            inner = text.strip()
            inner = inner[1:-1] if inner[:1] + inner[-1:] in ("()", "[]") else inner
            text = yaml.load(inner if kind is dict else f"[{inner}]", yaml.BaseLoader)
        if not isinstance(text, kind):
            raise ValueError
        return _guess(text)
    if not isinstance(text, str):
        raise ValueError
    if kind is bool:
        return _TRUTHS[text.strip().lower()]
    if kind is int:  # a spreadsheet may write 4 as 4.0
        return int(re.sub(r"\.0*$", "", text.strip()))
    if kind is float and not math.isfinite(float(text)):
        raise ValueError
    return kind(text)


def _guess(text: Text) -> Any:
    """A number or a truth value only where that reads back as the same text."""
    if isinstance(text, list):
        return [_guess(each) for each in text]
    if isinstance(text, dict):
        return {key: _guess(each) for key, each in text.items()}
    if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and str(float(text)) == text:
        return float(text)
    return {"True": True, "true": True, "False": False, "false": False, "None": None}.get(text, text)
