"""What a hunt asks of its child, besides trials."""

from __future__ import annotations

import contextlib
import inspect
import math
from dataclasses import replace
from typing import Any, NamedTuple

from repro.cases.target import Target
from repro.records import Call, Setup


class Recipe(NamedTuple):
    """The inputs that a finding's script makes up, and what the call gets wrong on them."""

    call: Call  # with all its tensors, a function's ``grad_output`` too
    operands: list[Any]  # of ``reproducers.values``, as the sign is of ``reproducers.signs``
    on_host: list[str]
    sign: Any = None
    is_blind: bool = False  # these inputs do not show the fault, or may be invalid


def recipe_for(setup: Setup, device: str, target: Target, runs: bool) -> Recipe:
    """The values lie in the ranges of the hunt's own. Unless it ``runs``, the recipe has no sign."""
    import torch

    import repro
    from repro.cases import trial
    from repro.cases.functions import computation
    from repro.oracle import effects
    from repro.reproducers import signs, values
    from repro.runtime.planner import describe

    place = torch.device(device)
    trial.begin(setup, place)
    call = trial.inputs_of(setup, place)
    on_host = [name for name, x in values.named(call.args) if x.device.type != place.type]
    recipe = Recipe(describe(call), values.operands_like(call), on_host)
    if not runs or values.must_fit(call):
        return recipe._replace(is_blind=values.must_fit(call))
    del call  # there may be no room for both
    call = values.made_up(recipe.call, recipe.operands, place, on_host)
    with setup.flags.applied(), repro.guard() if target.backend == "guard" else contextlib.nullcontext():
        before = effects.snapshot(call)
        outputs = effects.outputs(call, computation(setup.call, target)(call.args))
        _, check = trial.judge(replace(setup, real=True), target, before, outputs)
    return recipe._replace(sign=signs.of_check(check, outputs))


def load_function(name: str) -> tuple[int, float]:
    """Import the function, and return the least and the most positional arguments that it takes."""
    from repro.cases.functions import resolve

    function = resolve(name)
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # a builtin does not say
        return 0, math.inf
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    any_number = any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return sum(each.default is each.empty for each in positional), math.inf if any_number else len(positional)


def require_native(device: str) -> None:
    from repro.system import native

    native.load(device)


def run_script(source: str) -> int:
    """The exit status of a reproducer. The worker must be fresh, since the script forks."""
    try:
        exec(compile(source, "reproducer.py", "exec"), {"__name__": "__main__"})
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0
