"""How a result looks in a notebook: a short verdict, then tables or a picture.

Every text is escaped. Nothing sets the colour of text or of the page, so any theme suits. Only the standard
library is imported, since a ``Stack`` is also made in environments that have nothing else.
"""

from __future__ import annotations

import html
from collections.abc import Iterable, Sequence
from typing import Literal

# From Okabe and Ito's palette, which readers with colour blindness can tell apart.
BLUE, GREEN, ORANGE, GREY = "#0072b2", "#009e73", "#d55e00", "#8c8c8c"

Tone = Literal["plain", "good", "bad", "muted"]
COLOURS: dict[Tone, str] = {"plain": BLUE, "good": GREEN, "bad": ORANGE, "muted": GREY}

_ROWS_SHOWN = 10  # of a result's table; further ones are folded
_LONG_WORD, _LONG_TEXT = 18, 40
_PHONE_LETTERS = 32  # that fit side by side in a table on a phone

# On a phone, a row of a wide table becomes a list, with each column's name before its value.
_STYLE = """<style>
div.repro { overflow-wrap: anywhere; }
div.repro table.rows { table-layout: auto; margin: .4em 0; overflow-wrap: break-word; }
div.repro table.rows :is(th, td) { text-align: left; vertical-align: top; white-space: pre-line; }
div.repro table.rows td.long { overflow-wrap: anywhere; }
div.repro summary { cursor: pointer; margin: .4em 0; }
@media (max-width: 700px) {
  div.repro table.wide thead, div.repro table.wide td:empty { display: none; }
  div.repro table.wide, div.repro table.wide :is(tbody, tr), div.repro table.wide td:not(:empty) {
    display: block; overflow-wrap: anywhere; padding: .1em .25em; }
  div.repro table.wide td:first-child { font-weight: 600; }
  div.repro table.wide td::before { content: attr(data-column) ": "; opacity: .7; font-weight: normal; }
}</style>"""


class Html(str):
    """Text that is HTML already. ``markupsafe`` knows it as such, and this module knows a ``Markup``."""

    def __html__(self) -> str:
        return self


def _escaped(value: object) -> str:
    return str(value) if hasattr(value, "__html__") else html.escape(str(value))


def _filled(template: str, *values: object) -> Html:
    return Html(template.format(*map(_escaped, values)))


def _joined(parts: Iterable[object]) -> Html:
    return Html("".join(map(_escaped, parts)))


def with_code(text: str) -> Html:
    """The text, with what stands between backticks set as code."""
    parts = text.split("`") if text.count("`") % 2 == 0 and not hasattr(text, "__html__") else [text]
    return _joined(_filled("<code>{}</code>", x) if index % 2 else x for index, x in enumerate(parts))


def box(text: str, tone: Tone = "plain") -> Html:
    style = f"border-left:4px solid {COLOURS[tone]};margin:.2em 0;padding:.4em .8em;white-space:pre-wrap"
    return _filled('<div style="{}">{}</div>', style, with_code(text))


def verdict(headline: str, tone: Tone, *details: str | None) -> Html:
    """The first part of every display. Its words must say what its colour does."""
    lines = (_filled("<br>{}", with_code(each)) for each in details if each)
    return box(_filled("<b>{}</b>{}", headline, _joined(lines)), tone)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    """``None`` is an empty cell. With no columns there is no heading, and with no rows no table."""
    body = [["" if cell is None else str(cell) for cell in row] for row in rows]
    if not body:
        return Html()
    names = columns or [""] * len(body[0])
    has_sentences = len(columns) > 2 and any(len(cell) > _LONG_TEXT for row in body for cell in row)
    letters = sum(map(_least_letters, zip(columns, *body, strict=False)))
    is_wide = len(columns) > 4 or has_sentences or letters > _PHONE_LETTERS
    is_wide = is_wide or any(map(_has_long_word, columns))
    return _filled(
        '<table class="rows{}"><thead><tr>{}</tr></thead><tbody>{}</tbody></table>',
        " wide" * is_wide,
        _joined(_filled("<th>{}</th>", name) for name in columns),
        _joined(_filled("<tr>{}</tr>", _joined(map(_cell, row, names))) for row in body),
    )


def _least_letters(column: Iterable[str]) -> int:
    """The width that a column needs, unless its words are broken in the middle."""
    return max((min(len(word), _LONG_WORD) for text in column for word in text.split()), default=0)


def _has_long_word(text: str) -> bool:
    return any(len(word) > _LONG_WORD for word in text.split())


def _cell(text: str, column: str) -> Html:
    return _filled('<td class="{}" data-column="{}">{}</td>', "long" * _has_long_word(text), column, text)


def pairs(rows: Iterable[tuple[str, object]]) -> Html:
    """Labels and their values. One whose value is None or empty is left out."""
    return table((), [row for row in rows if row[1] not in (None, "")])


def listing(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    """A table that may be long. Only its first rows show, until the reader asks for the others."""
    body = list(rows)
    first, rest = body[:_ROWS_SHOWN], body[_ROWS_SHOWN:]
    return _joined([table(columns, first), folded(f"{len(rest):,} more", table(columns, rest))])


def folded(label: str, part: Html) -> Html:
    """A part that opens on a click. Nothing, if the part is empty."""
    return part and _filled("<details><summary>{}</summary>{}</details>", label, part)


def code(text: str | None) -> Html:
    return _filled('<pre style="white-space:pre-wrap;margin:.4em 0">{}</pre>', text) if text else Html()


def strip(label: str, segments: Iterable[tuple[float, float]], tone: Tone) -> Html:
    """A bar under a label. Each segment is its share of the width, and its depth of colour from 0 to 1."""
    stops, start = [], 0.0
    for width, depth in segments:
        stops.append(f"{COLOURS[tone]}{round(255 * depth):02x} {start:.2%} {start + width:.2%}")
        start += width
    style = f"height:1em;border:1px solid {GREY};background:linear-gradient(to right,{','.join(stops)})"
    return _filled('<div style="margin:.4em 0;max-width:46em">{}<div style="{}"></div></div>', label, style)


def bundle(text: str, parts: Iterable[Html]) -> dict[str, str]:
    """One output of a notebook, as plain text and as HTML."""
    body = _joined(parts)
    # MathJax would otherwise typeset whatever stands between two dollar signs.
    page = f'<div class="repro tex2jax_ignore mathjax_ignore">{body}</div>'
    return {"text/plain": text, "text/html": page + _STYLE * ("<table" in body)}


class Displayed:
    """A result that shows ``_display()`` as the last value of a cell, and in a terminal its ``str``."""

    def _display(self) -> Iterable[Html]:
        raise NotImplementedError

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:
        return bundle(str(self), self._display())


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
