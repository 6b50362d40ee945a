"""Where each output of an interpolation lies in the input, and the weights around that position."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from repro.ops.spatial.windows import Period, Windows, period_of
from repro.records.calls import family

FLOAT32_POSITIONS = 2**22  # from here on, float32 no longer holds a quarter of an element
_MAX_PERIOD = 1024
_LINEAR = ("linear", "bilinear", "trilinear")
SCALES = {1: ("scales",), 2: ("scales_h", "scales_w"), 3: ("scales_d", "scales_h", "scales_w")}
# torch's operator, by F.interpolate's mode, the number of spatial dimensions and whether it antialiases.
OPERATORS = {
    **{("nearest", rank, False): f"upsample_nearest{rank}d" for rank in SCALES},
    **{("nearest-exact", rank, False): f"_upsample_nearest_exact{rank}d" for rank in SCALES},
    **{(mode, n, False): f"upsample_{mode}{n}d" for n, mode in enumerate(_LINEAR, 1)},
    ("bicubic", 2, False): "upsample_bicubic2d",
    **{(mode, 2, True): f"_upsample_{mode}2d_aa" for mode in ("bilinear", "bicubic")},
}
_FORMS = {name: form for form, name in OPERATORS.items()}


def form_of(op: str) -> tuple[str, int, bool]:
    """The key of ``OPERATORS`` for a forward or a backward operator."""
    return _FORMS[family(op).removesuffix("_backward")]


def is_nearest(op: str) -> bool:
    return form_of(op)[0] in ("nearest", "nearest-exact")


@dataclass(frozen=True)
class Filter(Windows):
    taps: int  # 1 is nearest, 2 linear and 4 cubic
    centres: bool  # an element lies at its centre; plain "nearest" puts it at its start
    antialias: bool
    align_corners: bool
    scale: float | None  # outputs for each input, if the caller gave that

    @property
    def folds(self) -> bool:  # type: ignore[override]
        return not self.antialias

    @property
    def _step(self) -> float:
        """Inputs for each output."""
        if self.align_corners:
            return (self.inputs - 1) / (self.outputs - 1) if self.outputs > 1 else 0.0
        return 1 / self.scale if self.scale and self.scale > 0 else self.inputs / self.outputs

    @property
    def _is_dyadic(self) -> bool:
        """Whether float32 holds the positions exactly, while they are small."""
        return (self._step * 64).is_integer()

    @property
    def _stretch(self) -> float:
        return max(self._step, 1) if self.antialias else 1

    def _positions(self, outputs: Tensor) -> Tensor:
        """The input's element i covers i to i + 1."""
        corners = self.align_corners and not self.antialias
        places = outputs.double() + (0.5 if self.centres and not corners else 0)
        positions = places * self._step
        if self.taps == 1 and max(self.inputs, self.outputs) <= FLOAT32_POSITIONS:
            positions = (places.float() * self._step).double()  # a tie must fall as it does in torch
        return positions + 0.5 * corners

    def bounds(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        positions, radius = self._positions(outputs), self.taps / 2 * self._stretch
        first = (positions + (0.5 - radius)).floor().long()
        return first, (positions + (0.5 + radius)).floor().long() if self.antialias else first + self.taps

    def weigh(self, outputs: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.taps == 1:
            return inputs.clamp(0, self.inputs - 1), None
        weights = self._weights(outputs, inputs)
        if not self.antialias:
            return inputs.clamp(0, self.inputs - 1), weights
        # An antialiased window is cut off at the ends, and what is left of it sums to 1.
        distinct, rows = outputs.unique_consecutive(return_inverse=True)
        width = min(math.ceil(self.taps * self._stretch) + 1, self.inputs)
        places = self.bounds(distinct)[0].clamp(min=0)[:, None] + torch.arange(width, device=outputs.device)
        totals = (self._weights(distinct[:, None], places) * (places < self.inputs)).sum(1)
        return inputs, weights / totals[rows]

    def _weights(self, outputs: Tensor, inputs: Tensor) -> Tensor:
        x = (inputs.double() + 0.5 - self._positions(outputs)).abs() / self._stretch
        if self.taps == 2:
            return (1 - x).clamp(min=0)
        a = -0.5 if self.antialias else -0.75  # Keys' cubic, with Pillow's constant or OpenCV's
        outer = a * (x - 1) * (x.clamp(max=2) - 2) ** 2
        return torch.where(x < 1, 1 + x * x * ((a + 2) * x - a - 3), outer)

    def period(self) -> Period | None:
        if self.align_corners or (self.taps == 1 and not self._is_dyadic):
            return None
        reach = self.taps * self._stretch + self._step if self.taps > 1 else 0
        if not self.scale:
            return self.common_period(reach)
        ratio = Fraction(self.scale).limit_denominator(_MAX_PERIOD)
        if float(ratio) != self.scale or self.outputs != int(self.inputs * ratio):
            return None
        stays_or_doubles = self.outputs // self.inputs in (1, 2)
        if self.inputs % ratio.denominator and stays_or_doubles and ratio.denominator > 2:
            return None  # a slab could meet torch's shortcut for such sizes
        return period_of(ratio.denominator, ratio.numerator, reach)
