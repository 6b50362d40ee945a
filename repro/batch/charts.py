"""Bar charts as HTML, for the report and the notebooks. Unlike images, they stay readable on a phone."""

from __future__ import annotations

import math
from collections.abc import Mapping

from markupsafe import Markup

from repro.display import BLUE, GREEN, ORANGE

WRONG = " (wrong)"  # ends the label of a measurement whose call gave a wrong result

_HATCHED = f"repeating-linear-gradient(135deg,{ORANGE} 0 5px,#fbe3d0 5px 8px)"
_CELL = "padding:2px 4px;background:none;border:0"
_BAR = Markup(
    f'<tr style="background:none"><td style="{_CELL};text-align:left;width:45%">{{label}}</td>'
    f'<td style="{_CELL}"><div class="bar {{kind}}" '
    'style="height:1em;min-width:1px;width:{percent:.1f}%;background:{fill}"></div></td>'
    f'<td style="{_CELL};text-align:right;width:6.5em">{{value}}</td></tr>'
)
_CHART = Markup(
    '<figure style="margin:.6em 0;max-width:46em;overflow-wrap:anywhere">'
    '<figcaption style="font-weight:600">{title}</figcaption>'
    '<table style="width:100%;margin:0;font-size:13px;table-layout:fixed">{bars}</table></figure>'
)
_SENTENCE = Markup('<div style="margin:.6em 0;overflow-wrap:anywhere"><div><b>{}</b></div>{}: {}</div>')


def number(value: float) -> str:
    """Three significant digits, and no exponent for a large value."""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def quantity(value: float, unit: str) -> str:
    """A value with its unit. One in GB is converted to the unit that suits it, such as "524 kB"."""
    if unit == "GB":
        for smaller in ("MB", "kB", "B"):
            if abs(value) < 0.9995:
                value, unit = value * 1000, smaller
    return f"{number(value)} {unit}"


def memory(size: float | None) -> str | None:
    """A number of bytes, in the unit that suits it. None if it was not measured."""
    return None if size is None else quantity(size / 1e9, "GB")


def html(title: str, values: Mapping[str, float], unit: str) -> Markup:
    """One bar for each label. Fewer than two values compare with nothing, and become a sentence."""
    values = {label: value for label, value in values.items() if math.isfinite(value) and value >= 0}
    if len(values) < 2:
        return Markup().join(_SENTENCE.format(title, k, quantity(v, unit)) for k, v in values.items())
    longest = max(values.values()) or 1
    bars = (
        _BAR.format(
            label=Markup("<b>{}</b>").format(label) if label.endswith(WRONG) else label,
            kind="wrong" if label.endswith(WRONG) else "",
            fill=_HATCHED if label.endswith(WRONG) else GREEN if label.startswith("repro") else BLUE,
            percent=100 * value / longest,
            value=quantity(value, unit),
        )
        for label, value in values.items()
    )
    return _CHART.format(title=title, bars=Markup().join(bars))
