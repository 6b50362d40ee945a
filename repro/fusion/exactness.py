"""The self-test: a pointwise formula is used only once it has given the bits of this torch's own kernel.

It tries every value of a 16-bit operand, so a quicker formula can be used wherever it rounds alike.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.fusion.recipes import Number, Operand, Recipe
from repro.records import Args, Call, TensorSpec, signature
from repro.runtime import native

_SAMPLES = {"cuda": 2**21, "cpu": 2**17}  # enough to meet a 16-bit result that a last float32 bit changes
_NUMBERS = {
    "float64": (0.3, -7.7, 1.1e-3, 13.856406, 1 / 3, 1234.567),
    "int64": (3, -7, 1001),
    "bool": (True,),
}
_SPECIAL = (0.0, -0.0, 1.0, -1.0, math.inf, -math.inf, math.nan, 3.0)


def exact_formula(call: Call, formulas: Sequence[str], device: torch.device) -> tuple[str, str] | None:
    """The first of the formulas that gives torch's bits, and the result's dtype.

    In a formula, ``rounded(x)`` rounds to the dtype in which torch would compute a sum of the tensors.
    """
    args = {name: _as_sample(value, device) for name, value in call.args.items()}
    return _tested(Call.of(call.op, **args), tuple(formulas), device)


def _as_sample(value: object, device: torch.device) -> object:
    return (
        replace(value, shape=(_SAMPLES[device.type],), strides=(1,)) if isinstance(value, Operand) else value
    )


@functools.lru_cache(maxsize=1024)
def _tested(call: Call, formulas: tuple[str, ...], device: torch.device) -> tuple[str, str] | None:
    generator, tensors = torch.Generator(device).manual_seed(0), dict(call.tensors())
    samples = {name: _samples(x, place, generator) for place, (name, x) in enumerate(tensors.items())}
    common = functools.reduce(torch.promote_types, (x.dtype for x in samples.values()))
    wrapped = [(name, x) for name, x in call.args.items() if isinstance(x, Number)]
    trials = [{name: number} for name, x in wrapped for number in _NUMBERS[x.dtype]] or [{}]
    try:
        expected = [_by_torch(call, samples, numbers) for numbers in trials]
    except (RuntimeError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        return None  # the call runs at once, and raises that
    result = TensorSpec.of(expected[0])
    operands = {name: replace(x, slot=slot) for slot, (name, x) in enumerate(tensors.items())}  # type: ignore[call-arg]

    def is_exact(formula: str, numbers: dict[str, float], theirs: Tensor) -> bool:
        recipe = Recipe("", device, len(operands))
        named: dict[str, Any] = call.args | operands | numbers
        recipe.compute(ours := recipe.map(formula, result, **named))
        return _has_same_bits(
            native.load().run_recipe(recipe.returning(ours), list(samples.values())), theirs
        )

    for formula in formulas if result.dtype in ("float16", "bfloat16", "float32", "bool") else ():
        formula = formula.replace("rounded(", f"{str(common).removeprefix('torch.')}(").replace(
            "bool(", "boolean("
        )
        if all(is_exact(formula, *pair) for pair in zip(trials, expected, strict=True)):
            return formula, result.dtype
    return None


def _by_torch(call: Call, samples: dict[str, Tensor], numbers: dict[str, float]) -> Tensor:
    own = signature.of(call.op)
    positional, keywords = own.spread(
        Args(call.args | {name: x.clone() for name, x in samples.items()} | numbers)
    )
    return own.operator(*positional, **keywords)  # type: ignore[no-any-return]


def _samples(spec: TensorSpec, place: int, generator: torch.Generator) -> Tensor:
    """Usual values, any bits at all, and special values in every combination with the other operands'."""
    count, dtype, device = spec.numel, getattr(torch, spec.dtype), generator.device
    x = torch.randn(count, generator=generator, device=device, dtype=torch.float32).mul_(3)
    if dtype is torch.bool:
        return x > 0
    x = x.to(dtype)
    x.view(torch.uint8)[-count // 2 :].random_(generator=generator)
    special = torch.tensor(_SPECIAL, dtype=dtype, device=device)
    x[:4096] = special[torch.arange(4096, device=device) // len(_SPECIAL) ** place % len(_SPECIAL)]
    if dtype.itemsize == 2 and place == 0:
        x.view(torch.int16)[-(2**16) :] = torch.arange(-(2**15), 2**15, device=device)
    return x


def _has_same_bits(ours: Tensor, theirs: Tensor) -> bool:
    """One NaN is as good as another."""
    return bool(
        (((ours == theirs) & (ours.signbit() == theirs.signbit())) | (ours.isnan() & theirs.isnan())).all()
    )
