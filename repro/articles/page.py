"""Text, tables and plots in one style for all notebooks. Text is always escaped."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Literal

from IPython.display import display
from matplotlib import pyplot
from matplotlib.axes import Axes

Tone = Literal["plain", "good", "bad", "muted"]

# From Okabe and Ito's palette, which readers with colour blindness can tell apart.
COLOURS: dict[Tone, str] = {"plain": "#0072b2", "good": "#009e73", "bad": "#d55e00", "muted": "#8c8c8c"}


def say(text: str, tone: Tone = "plain") -> None:
    """A sentence that depends on the run."""
    style = f"border-left:4px solid {COLOURS[tone]};padding:.4em .8em;white-space:pre-wrap"
    _show(text, f'<div style="{style}">{escape(text)}</div>')


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """``None`` is an empty cell. With no columns there is no heading."""
    body = [["" if cell is None else str(cell) for cell in row] for row in rows]

    def line(cells: Sequence[str], tag: str) -> str:
        marked = (f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
        return f"<tr>{''.join(marked)}</tr>"

    html = f"<thead>{line(columns, 'th')}</thead><tbody>{''.join(line(r, 'td') for r in body)}</tbody>"
    text = "\n".join(" | ".join(row) for row in [columns, *body] if row)
    _show(text, f'<table style="table-layout:auto;margin-left:0">{html}</table>')


def axes(title: str, *, height: float = 3.2) -> Axes:
    """The axes of a new figure, which a notebook shows at the end of the cell."""
    _, plot = pyplot.subplots(figsize=(8.5, height), dpi=110, layout="constrained")
    plot.set_title(title, loc="left", fontsize=11, parse_math=False)
    plot.spines[["top", "right"]].set_visible(False)
    return plot


def bars(title: str, values: Mapping[str, float], unit: str, tones: Mapping[str, Tone] | None = None) -> None:
    """One labelled bar for each variant, from the top down. Nothing, if there are none."""
    if not values:
        return
    plot = axes(title, height=1.0 + 0.34 * len(values))
    colours = [COLOURS[(tones or {}).get(label, "plain")] for label in values]
    drawn = plot.barh(range(len(values)), list(values.values()), color=colours)
    plot.bar_label(drawn, [f"{number(value)} {unit}" for value in values.values()], padding=4)
    plot.set_yticks(range(len(values)), list(values), parse_math=False)
    plot.set_xlabel(unit)
    plot.margins(x=0.15)
    plot.invert_yaxis()


def number(value: float) -> str:
    """Three significant digits, and no exponent for a large value."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _show(text: str, html: str) -> None:
    # MathJax would otherwise typeset whatever stands between two dollar signs.
    html = f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
    display({"text/plain": text, "text/html": html}, raw=True)
