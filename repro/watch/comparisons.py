"""``repro.compare``."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.drift import causes, scanning
from repro.drift.sides import Side
from repro.drift.spots import Spot
from repro.oracle import boxes
from repro.records.comparison import Comparison, Parting
from repro.reproducers.findings import of_site
from repro.trace.following import COMPILED
from repro.watch.model_runs import Model, Run, Value

_LISTED = 3  # results that differ, the worst first
_MOST_ROUNDING = 0.05  # results that are further apart are not the same, however both round


class _Gap(NamedTuple):
    name: str
    layer: str
    error: float  # relative to the result's size
    how: str = ""  # in words, where no number says it

    def __str__(self) -> str:
        return f"{self.name} {self.how or f'by {100 * self.error:.3g}%'}"


def compare(a: Callable[..., Any], b: Callable[..., Any], /, *inputs: Any, **keywords: Any) -> Comparison:
    """Run two modules or functions on the same inputs and random state, and compare outputs and gradients.

    Where they differ by more than rounding, ``first`` names the layer and the call at which they part. Its
    ``wrong`` is the side whose kernel fails against float64, or that strays from its own run in float64.
    """
    for name, each in (("a", a), ("b", b)):
        if not callable(each):
            raise TypeError(f"{name} is {type(each).__name__}; expected a module or a function")
    has_weights = any(isinstance(each, torch.nn.Module) and list(each.parameters()) for each in (a, b))
    for by_inputs in (False,) if has_weights else (True, False):
        models = Model(a, inputs, keywords, by_inputs), Model(b, inputs, keywords, by_inputs)
        try:
            runs = [each.run() for each in models]
            break
        except RuntimeError:  # perhaps a function has no gradient
            if not by_inputs:
                raise
    if not (runs[0].outputs or runs[1].outputs):
        raise ValueError("neither a nor b returns a tensor or a number, so there is nothing to compare")
    gaps, left_out = list(_gaps(*runs)), _left_out(*runs)
    wide = [_in_float64(model, run) for model, run in zip(models, runs, strict=True) if gaps]
    strays = [own and list(_gaps(run, own)) for run, own in zip(runs, wide, strict=False)]
    reader = _read(*(again := [each.run(audited=True) for each in models] if gaps else runs))
    if not gaps or (not reader.scan.wrong and _is_rounding(gaps, wide, strays)):
        return Comparison(True, None, (replace(reader.process(), first=None),), (), left_out)
    if questions := reader.open_questions():
        replays = ([spot.calls[side] for spot in questions] for side in (0, 1))
        reader = _read(*(x.run(audited=True, replay=calls) for x, calls in zip(models, replays, strict=True)))
    if (spot := reader.scan.wrong) and spot == reader.first():
        first = reader.parting(spot)
    elif unsteady := _unsteady(models, runs, again):
        first = unsteady
    else:
        first = reader.also_wrong(_without_wrong_kernel(models, runs, wide, strays, reader, gaps))
    first = replace(first, script_file=None)
    worst = sorted(gaps, key=lambda gap: -gap.error)[:_LISTED]
    first = replace(
        first, evidence=f"{first.evidence}\nresults that differ: {len(gaps)}; {', '.join(map(str, worst))}"
    )
    return Comparison(False, first, (replace(reader.process(), first=first),), (), left_out)


def _read(a: Run, b: Run) -> causes.Reader:
    sides = Side(a.parts), Side(b.parts)
    return causes.Reader(scanning.scan(*sides), *sides, is_one_program=False)


def _is_rounding(gaps: list[_Gap], wide: list[Run | None], strays: list[list[_Gap] | None]) -> bool:
    """They agree in float64, and are no further apart than even the better one is from that."""
    if not (wide[0] and wide[1]) or any(_gaps(wide[0], wide[1])):
        return False
    least = min(_largest(each or []) for each in strays)
    return _largest(gaps) <= min(2 * least, _MOST_ROUNDING)


def _largest(gaps: list[_Gap]) -> float:
    return max((each.error for each in gaps), default=0)


def _unsteady(models: tuple[Model, Model], runs: list[Run], again: list[Run]) -> Parting | None:
    """Where a side parts from its own earlier run. Then nothing follows from any further one."""
    for name, model, run, second in zip("ab", models, runs, again, strict=True):
        if any(_gaps(run, second)) and (found := _parting(_read(run, model.run()))):
            evidence = f"{name} does not repeat its own results, so it keeps a state or has its own generator"
            return replace(found, evidence=evidence) if found.cause != "kernel" else None
    return None


def _without_wrong_kernel(
    models: tuple[Model, Model],
    runs: list[Run],
    wide: list[Run | None],
    strays: list[list[_Gap] | None],
    reader: causes.Reader,
    gaps: list[_Gap],
) -> Parting:
    if any(run.draws and run.is_compiled for run in runs):
        evidence = "compiled code draws other random numbers than eager code, so turn dropout off with eval()"
        return Parting(
            0, gaps[0].layer or gaps[0].name, COMPILED, "", False, "random", gaps[0].error, evidence
        )
    errors = [None if each is None else _largest(each) for each in strays]
    off = [name for name, error in zip("ab", errors, strict=True) if error]
    found = None
    if any(
        run.is_compiled for run in runs
    ):  # a graph has no layers, but the same code has them in eager mode
        eager = [each.run(eager=True) for each in models]
        pairs = [
            (eager[0], eager[1]),
            *((eager[at], own) for at, own in enumerate(wide) if own and errors[at]),
        ]
        if pair := next((each for each in pairs if any(_gaps(*each))), None):
            found = _parting(_read(*pair))
    else:
        found = _parting(reader, reader.scan.overflow if math.inf in errors else None)
    if found is None:  # a gradient goes wrong in the last layer that has a wrong one
        gap = next((x for x in gaps if x.name.startswith("output")), gaps[-1])
        call = COMPILED if any(run.is_compiled for run in runs) else gap.name
        evidence = "no call that both sides make shows where"
        found = Parting(
            0, gap.layer or gap.name, call, "", gap.name.startswith("gradient"), "calls", gap.error, evidence
        )
    if found.cause == "random":
        return replace(found, evidence=f"{found.evidence}, or turn dropout off with eval()")
    lines = [
        f"{name} cannot be repeated in float64"
        if error is None
        else f"{name} has NaN or infinities that its own run in float64 lacks"
        if error == math.inf
        else f"{name} is {100 * error:.3g}% off its own run in float64"
        if error
        else f"{name} agrees with its own run in float64"
        for name, error in zip("ab", errors, strict=True)
    ]
    wrong: Any = "both" if len(off) == 2 else next(iter(off), None)
    cause = "rounding" if wrong and found.cause in ("kernel", "calls", "inputs") else found.cause
    if not wrong and cause == "rounding" and None not in errors:
        cause = "arguments"  # or weights: they compute other things, in float64 too
    evidence = (
        found.evidence.partition(", so one side is wrong")[0] if cause != found.cause else found.evidence
    )
    return replace(found, cause=cause, wrong=wrong, evidence="\n".join([evidence, "; ".join(lines)]))


def _parting(reader: causes.Reader, spot: Spot | None = None) -> Parting | None:
    spot = spot or reader.scan.jump or reader.scan.outside.get("result") or reader.scan.steepest
    return spot and replace(reader.parting(spot), script=of_site(spot.sites[1], reader.setting))


def _in_float64(model: Model, run: Run) -> Run | None:
    """None if it fails there, or draws other random numbers."""
    try:
        wide = model.run(wide=True)
    except Exception:  # any code can come here, and it has run in its own dtypes
        return None
    jump = _read(run, wide).scan.jump if run.draws else None
    return None if jump and jump.sites[0].kind == "random" else wide


def _paired(a: dict[str, Value], b: dict[str, Value]) -> dict[str, str]:
    """By name. Where names differ, first by the parameters' values, and the rest in order if shapes agree."""
    pairs = _by_values(a, b) if a.keys() != b.keys() else {}
    taken = set(pairs.values())
    mine, theirs = [x for x in a if x not in pairs], [x for x in b if x not in taken]
    is_alike = len(a) == len(b) and [a[x].tensor.shape for x in mine] == [b[x].tensor.shape for x in theirs]
    if is_alike and set(mine) != set(theirs):
        pairs |= zip(mine, theirs, strict=True)
    else:
        pairs |= {x: x for x in mine if x in b and x not in taken and a[x].tensor.shape == b[x].tensor.shape}
    return {name: pairs[name] for name in a if name in pairs}


def _by_values(a: dict[str, Value], b: dict[str, Value]) -> dict[str, str]:
    """The parameters that have just one twin on the other side, as far as bfloat16 can tell."""
    groups = defaultdict(list)
    for name, y in b.items():
        groups[y.tensor.shape, y.source, len(y.weights)].append(name)
    twins = [
        (name, other)
        for name, x in a.items()
        for other in groups[x.tensor.shape, x.source, len(x.weights)]
        if x.weights
        and all(abs(p - q) <= abs(p) / 128 for p, q in zip(x.weights, b[other].weights, strict=True))
    ]
    mine, theirs = Counter(x for x, _ in twins), Counter(y for _, y in twins)
    return {x: y for x, y in twins if mine[x] == theirs[y] == 1}


def _left_out(a: Run, b: Run) -> tuple[str, ...]:
    pairs = _paired(a.gradients, b.gradients)
    unfollowed = (f"in {side}, {x}" for side, run in zip("ab", (a, b), strict=True) for x in run.problems)
    lone = ([x for x in a.gradients if x not in pairs], [x for x in b.gradients if x not in pairs.values()])
    return tuple(unfollowed) + tuple(
        f"gradients that only {side} has: {len(x)}, such as the {x[0]}"
        for side, x in zip("ab", lone, strict=True)
        if x
    )


def _gaps(a: Run, b: Run) -> Iterator[_Gap]:
    """The results that differ by more than the less precise side rounds."""
    eps = max(a.eps, b.eps)
    for name in dict.fromkeys([*a.outputs, *b.outputs]):
        if (
            name not in a.outputs
            or name not in b.outputs
            or a.outputs[name].tensor.shape != b.outputs[name].tensor.shape
        ):
            yield _Gap(name, "", math.inf, "in form")
            continue
        difference, size = _norms(a.outputs[name].tensor, b.outputs[name].tensor)
        if difference > size * max(8 * eps, min(5e-5, 1e7 * eps)):
            yield _gap(name, "", difference, size)
    norms = {
        x: _norms(a.gradients[x].tensor, b.gradients[y].tensor)
        for x, y in _paired(a.gradients, b.gradients).items()
    }
    # The gradient of a bias before a norm is only noise, so each is held against the largest of its layer.
    groups = {name: (a.gradients[name].layer or name, a.gradients[name].source) for name in norms}
    sizes: dict[object, float] = defaultdict(float)
    for name, (_, size) in norms.items():
        sizes[groups[name]] = max(sizes[groups[name]], size)
    for name, (difference, _) in norms.items():
        # Where rounding moves an input across a kink, as a ReLU has, its gradient changes wholly.
        if difference > (size := sizes[groups[name]]) * 2 * math.sqrt(eps):
            yield _gap(name, a.gradients[name].layer, difference, size)


def _gap(name: str, layer: str, difference: float, size: float) -> _Gap:
    if difference == math.inf:
        return _Gap(name, layer, math.inf, "by a NaN or an infinity")
    return _Gap(name, layer, difference / size)


def _norms(a: Tensor, b: Tensor) -> tuple[float, float]:
    """The root mean squares of their difference, and of the larger. NaN on both sides is no difference."""
    a, b = (x if x.layout == torch.strided else x.to_dense() for x in (a, b))
    sums = [0.0, 0.0, 0.0]
    for box in boxes.runs(a.shape, boxes.slab(a.device)) if a.numel() else ():
        x, y = (each[box].to(a.device, torch.promote_types(each.dtype, torch.float64)) for each in (a, b))
        gap = (x - y).abs().nan_to_num(math.inf, math.inf).masked_fill((x == y) | (x.isnan() & y.isnan()), 0)
        for at, values in enumerate((gap, x.abs().nan_to_num(0, 0), y.abs().nan_to_num(0, 0))):
            sums[at] += float(values.square().sum()) / a.numel()
    return math.sqrt(sums[0]), math.sqrt(max(sums[1:]))
