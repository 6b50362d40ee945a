"""What can be said of a random result. It holds for a case's own inputs, which are alike throughout."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from repro.oracle import boxes
from repro.oracle.definitions.attention import grouped
from repro.oracle.interpreter import Interpreter
from repro.oracle.lazy import Evaluation, Lazy, apply
from repro.oracle.outcome import Check
from repro.oracle.tally import Tally
from repro.records import Args, TensorSpec

_SIGMAS = 8
_WINDOW = 2**16  # draws that are compared with earlier ones
_HARMLESS_LAG = 4099


def check_draws(result: Tensor) -> Check:
    """Every stretch of memory holds values that are spread as the first one's are, and no stretch repeats."""
    flat = result.permute(TensorSpec.of(result).order).reshape(-1)
    count, window = len(flat), min(_WINDOW, len(flat) // 4)
    right = Check((count,), exact=False, cell=(max(count, 1),))
    if window < 2 * _HARMLESS_LAG:
        return right

    def wrong(start: int, stop: int, share: float, fair: float, size: int, what: str) -> Check | None:
        if abs(share - fair) <= _SIGMAS * math.sqrt(
            2 * max(fair * (1 - fair), 1 / window) / min(size, window)
        ):
            return None
        found = replace(right, wrong=stop - start, first=(start,), last=(stop - 1,), counts=(stop - start,))
        return replace(found, got=share, expected=fair, note=f"that is the share of draws {what}")

    first = flat[:window].double()
    middle = float(first.median())
    above = torch.gt if bool((first > middle).any()) else torch.ge
    fair, step = float(above(flat[:window], middle).double().mean()), boxes.slab(flat.device)
    for start in range(0, count, step):
        part = flat[start : start + step]
        share = int(above(part, middle).count_nonzero()) / len(part)
        if found := wrong(start, start + len(part), share, fair, len(part), "above the median"):
            return found

    def repeated(lag: int) -> float:
        return int((flat[-window:] == flat[-window - lag : -lag]).count_nonzero()) / window

    fair = repeated(_HARMLESS_LAG)
    for lag in (2**power for power in range(16, (count - window).bit_length())):
        if found := wrong(
            lag, count, repeated(lag), fair, window, f"that equal the one {lag:,} places before"
        ):
            return found
    return right


def check_same_dropout(args: Args, of_values: Tensor) -> Check:
    """Whether attention's backward pass has dropped the scores that its forward pass did.

    The result is linear in the values, so Σ grad · result = Σ their gradient · values, for each column.
    """
    ev = Evaluation(of_values.device, boxes.slab(of_values.device), Interpreter(), ())

    def sums(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        terms: Lazy = apply(torch.mul, grouped(args, ev, a), grouped(args, ev, b))
        total, squares = (
            each.reduced([2, 3]).whole()[:, :, 0, 0] for each in (terms, apply(torch.square, terms))
        )
        return total, squares.sqrt()

    (expected, first), (got, second) = sums(args.grad_output, args.out), sums(of_values, args.value)
    allowed = max(4 * torch.finfo(of_values.dtype).eps, 2.0**-8) * (first + second + expected.abs())
    tally = Tally(tuple(got.shape), exact=False)
    tally.add(boxes.whole(got.shape), ~((got - expected).abs() <= allowed), got, expected)
    note = "these are sums over each head, which agree if both passes drop the same scores"
    return replace(tally.check(), note=note)
