"""Values arrive as text, and take the type that the notebook gives the parameter. So 9.10 stays 9.10."""

from __future__ import annotations

import math
import re
import reprlib
from collections.abc import Collection
from typing import Any

import yaml

from repro.batch import yaml_text
from repro.records.codec import suggestion

Text = str | list[Any] | dict[str, Any]  # as yaml_text gives it

MAX_LIST_VALUES = 10_000

_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number, with no thousands separator",
    float: "a number such as 0.5",
    str: "text",
    list: "a list such as 1,16,64",
    dict: "a mapping such as {a: 1}",
}
_SHAPE = re.compile(r"(?!0[xX])[0-9]+(?:(?:\s*[xX×*;]\s*|\s+)[0-9]+)+")  # 1x16x64, but not 0x10


def match(name: str, known: Collection[str]) -> str | None:
    """The parameter that a name means. Letter case is free, and a space or a hyphen stands for _."""
    if name in known:
        return name
    plain = re.sub(r"[\s-]+", "_", name.strip()).casefold()
    matches = [each for each in known if each.casefold() == plain]
    return matches[0] if len(matches) == 1 else None


def unknown(name: str, known: Collection[str]) -> str:
    """The message for a name that matches no parameter."""
    hint = suggestion(name[:100].lower(), known) if known else "no cell is tagged 'parameters'"
    return f"unknown parameter {reprlib.repr(name)}; {hint}"


def is_list(text: str) -> bool:
    """Whether text spells several values, such as 1,16,64 or 1x16x64."""
    return "," in text or bool(_SHAPE.fullmatch(text.strip("()[] ")))


def convert(name: str, text: Text, kind: type | None) -> Any:
    """A parameter's value from its text. If ``kind`` is None, the type is guessed from the text."""
    problem = f"parameter {name} is {reprlib.repr(text)}"
    try:
        if isinstance(text, str) and kind in (list, dict):
            text = _parse_collection(text, kind)
        return _guess(text) if kind is None else _convert(text, kind)
    except yaml_text.Refused as error:
        raise ValueError(f"{problem}: {error}") from None
    except (ValueError, KeyError, yaml.YAMLError):
        raise ValueError(f"{problem}; expected {_EXPECTED[kind or str]}") from None


def _parse_collection(text: str, kind: type | None) -> Any:
    inner = text.strip()
    inner = inner[1:-1].strip() if inner[:1] + inner[-1:] in ("()", "[]") else inner
    if _SHAPE.fullmatch(inner):
        inner = ",".join(re.findall("[0-9]+", inner))
    return yaml_text.load(inner if kind is dict else f"[{inner}]", MAX_LIST_VALUES)


def _convert(text: Text, kind: type) -> Any:
    if not isinstance(text, kind if kind in (list, dict) else str):
        raise ValueError
    if not isinstance(text, str):
        return _guess(text)
    if kind is bool:
        return _BOOLEANS[text.strip().lower()]
    if kind is int:  # a spreadsheet may write 4 as 4.0, but 4.000 may be four thousand
        return int(re.sub(r"\.(?!000$)0*$", "", text.strip()))
    if kind is float and not math.isfinite(float(text)):
        raise ValueError
    return kind(text)


def _guess(text: Text | None) -> Any:
    """Make text a number or a boolean only if that prints as the same text, so 9.10 stays text."""
    if text is None:
        return None
    if isinstance(text, list):
        return [_guess(each) for each in text]
    if isinstance(text, dict):
        return {key: _guess(each) for key, each in text.items()}
    if re.fullmatch(r"0|-?[1-9][0-9]{0,30}", text):
        return int(text)
    if re.fullmatch(r"-?[0-9]+\.[0-9]+", text) and str(float(text)) == text:
        return float(text)
    return None if text == "None" else {"true": True, "false": False}.get(text.lower(), text)
