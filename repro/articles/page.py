"""Text, tables and plots in one style for all notebooks. Text is always escaped."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from IPython.display import display
from markupsafe import Markup
from matplotlib import pyplot
from matplotlib.axes import Axes

from repro.batch import advice, charts

Tone = Literal["plain", "good", "bad", "muted"]

COLOURS: dict[Tone, str] = {
    "plain": charts.BLUE,
    "good": charts.GREEN,
    "bad": charts.ORANGE,
    "muted": charts.GREY,
}
FIGURE_WIDTH = 6.4  # inches; on a phone, the text of a wider figure is too small to read

# The classes "wide" and "long" let a job's page fit a table to a phone.
_TABLE = Markup(
    '<table class="{}" style="table-layout:auto;margin-left:0">'
    "<thead><tr>{}</tr></thead><tbody>{}</tbody></table>"
)
_HEADING = Markup('<th style="text-align:left">{}</th>')
_CELL = Markup('<td class="{}" data-column="{}" style="text-align:left">{}</td>')
_BOX = Markup('<div style="border-left:4px solid {};padding:.4em .8em;white-space:pre-wrap">{}</div>')


def say(text: str, tone: Tone = "plain") -> None:
    """Show a sentence that depends on the run. Only a ``Markup`` is taken as HTML."""
    if isinstance(text, Markup):
        plain = "\n".join(line.striptags() for line in text.split("<br>"))
        _show(plain, _BOX.format(COLOURS[tone], text))
    else:
        _show(text, _BOX.format(COLOURS[tone], advice.with_code(text)))


def heading(text: str) -> None:
    """Show a subheading that depends on the run."""
    _show(text, Markup("<h3>{}</h3>").format(text))


def not_run(reason: str) -> None:
    say(f"Not run: {reason.rstrip('.')}.", "muted")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """``None`` is an empty cell. With no columns there is no heading, and with no rows no table."""
    body = [["" if cell is None else str(cell) for cell in row] for row in rows]
    if not body:
        return

    heading = Markup().join(map(_HEADING.format, columns))
    names = columns or [""] * len(body[0])
    lines = (Markup("<tr>{}</tr>").format(Markup().join(map(_cell, row, names))) for row in body)
    is_wide = len(columns) > 4 or any(map(_has_long_word, columns))
    html = _TABLE.format("wide" if is_wide else "", heading, Markup().join(lines))
    _show("\n".join(" | ".join(row) for row in [columns, *body] if row), html)


def _has_long_word(text: str) -> bool:
    return any(len(word) > 18 for word in text.split())


def _cell(text: str, column: str) -> Markup:
    return _CELL.format("long" if _has_long_word(text) else "", column, text)


def subplots(height: float, rows: int = 1, columns: int = 1, dpi: int = 120) -> Any:
    """The rows of axes in a new figure, which a notebook shows at the end of the cell."""
    figure = pyplot.figure(figsize=(FIGURE_WIDTH, height), dpi=dpi, layout="constrained")
    return figure.subplots(rows, columns, squeeze=False)


def axes(title: str, *, height: float = 3.2) -> Axes:
    [[plot]] = subplots(height)
    plot.set_title(title, loc="left", fontsize=11, parse_math=False)
    plot.spines[["top", "right"]].set_visible(False)
    return plot


def bars(title: str, values: Mapping[str, float], unit: str) -> None:
    """Show a bar chart, or a sentence for a single value."""
    if values:
        lines = (f"{label}: {charts.quantity(value, unit)}" for label, value in values.items())
        _show("\n".join([title, *lines]), charts.html(title, values, unit))


def _show(text: str, html: Markup) -> None:
    # MathJax would otherwise typeset whatever stands between two dollar signs.
    wrapped = f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
    display({"text/plain": text, "text/html": wrapped}, raw=True)
