"""Text, tables and plots in one style for all notebooks. Text is always escaped."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from IPython.display import display as show_output
from markupsafe import Markup
from matplotlib import pyplot
from matplotlib.axes import Axes

from repro import display
from repro.batch import charts

FIGURE_WIDTH = 6.4  # inches; on a phone, the text of a wider figure is too small to read


def say(text: str, tone: display.Tone = "plain") -> None:
    """Show a sentence that depends on the run. Only a ``Markup`` is taken as HTML."""
    lines = (line.striptags() for line in text.split("<br>")) if isinstance(text, Markup) else [text]
    _show("\n".join(lines), display.box(text, tone))


def heading(text: str) -> None:
    """Show a subheading that depends on the run."""
    _show(text, Markup("<h3>{}</h3>").format(text))


def not_run(reason: str) -> None:
    say(f"Not run: {reason.rstrip('.')}.", "muted")


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """``None`` is an empty cell. With no columns there is no heading, and with no rows no table."""
    if body := [["" if cell is None else str(cell) for cell in row] for row in rows]:
        _show("\n".join(" | ".join(row) for row in [columns, *body] if row), display.table(columns, body))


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


def _show(text: str, html: str) -> None:
    show_output(display.bundle(text, [display.Html(html)]), raw=True)
