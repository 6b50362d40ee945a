"""Connects csrc/binding/fusion, which defers calls and launches kernels, with the Python that plans them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.fusion import graph, plans
from repro.fusion.recipes import Defer, Number, Operand, Recipe, writers
from repro.internals import compiler
from repro.internals.dispatcher import is_defined
from repro.internals.threads import interrupt_safe
from repro.records import ITEMSIZE, Args, Call, TensorSpec, signature
from repro.runtime import native
from repro.runtime.planner import decide, describe, gradients_at_risk, logger
from repro.runtime.settings import overrides
from repro.system.native import NativeUnavailable
from repro.system.native_build import BuildError

_MOST_DIMENSIONS = 8


def start(cpp: Any, judge: Callable[..., None], turn_off: Callable[[str], None]) -> None:
    """The binding's hooks for fusion stay, and do nothing until it is woken."""
    names = [op.replace(".", "::", 1) for op in writers]
    operators = [name.partition(".")[::2] for name in names if is_defined(name)]
    cpp.start_fusion(operators, _describe, functools.partial(_recipe, turn_off), _plan, judge)


def lost_route(cpp: Any) -> str | None:
    """The self-test of deferred tensors: a way to their memory that this torch takes without asking."""

    def assigned(x: Tensor) -> Tensor:
        (other := torch.empty(0, device="cpu")).data = x
        return other

    routes: dict[str, Callable[[Tensor], Any]] = {
        "data_ptr": lambda x: x,
        "detach": Tensor.detach,
        "a view": lambda x: x.view(2, -1).t(),
        "resize_": lambda x: x.detach().resize_(2),
        "Parameter": torch.nn.Parameter,
        "DLPack": torch.from_dlpack,
        "set_": lambda x: torch.empty(0, dtype=x.dtype, device="cpu").set_(x),  # type: ignore[call-overload]
        ".data =": assigned,
    }
    recipe = Recipe("", torch.device("cpu"), 1)
    recipe.returning(recipe.empty(TensorSpec.dense((4,), "float32")))
    for name, route in routes.items():
        x = cpp.run_recipe(recipe, [torch.empty(1, device="cpu")])
        try:
            if not 0 != route(x).data_ptr() == x.data_ptr():
                return name
        except RuntimeError:
            return name
    return None


@functools.cache
def refusal(device: torch.device) -> str | None:
    """Why no fused kernel can run there."""
    recipe, x = Recipe("", device, 1), torch.arange(1000.0, dtype=torch.float32, device=device)
    recipe.compute(y := recipe.map("-x", "float32", x=Operand(**vars(TensorSpec.of(x)), slot=0)))
    try:
        is_right = torch.equal(native.load(device).run_recipe(recipe.returning(y), [x]), -x)
    except (
        OSError,
        AttributeError,
        BuildError,
        NativeUnavailable,
    ) as error:  # a library or one of its functions is missing
        return str(error)
    return None if is_right else "a fused kernel gave a wrong result in its self-test"


def _describe(
    slot: int,
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    is_number: bool,
    pattern: Sequence[int],
) -> Operand | Number:
    name = str(dtype).removeprefix("torch.")
    return (
        Number(slot, name)
        if is_number
        else Operand(tuple(shape), tuple(strides), name, slot=slot, pattern=tuple(pattern))
    )


@interrupt_safe
def _recipe(
    turn_off: Callable[[str], None], overload: str, values: Sequence[Any], device: torch.device
) -> Recipe | None:
    if reason := refusal(device):
        turn_off(reason)
        return None
    try:
        return _written(overload, values, device)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # the call is as right if it runs at once
        logger.exception("%s is not fused, since its recipe failed", overload)
        return None


def _written(overload: str, values: Sequence[Any], device: torch.device) -> Recipe | None:
    own = signature.of(overload)
    call = Call.of(own.op, **dict(zip(own.names, values, strict=True)))
    tensors = [x for _, x in call.tensors()]
    if any(x.dtype not in ITEMSIZE or len(x.shape) > _MOST_DIMENSIONS for x in tensors):
        return None
    if any(
        isinstance(x, Operand) and not x.numel and x.dtype != "uint8" for x in values
    ):  # but cuDNN's reserve
        return None
    slots = len(tensors) + sum(isinstance(x, Number) for x in values)
    recipe = writers[own.op](call, Recipe(call.family.strip("_"), device, slots))
    if recipe is None or any(
        x.node.spec.numel >= overrides().limit - 1 for x in recipe.steps if isinstance(x, Defer)
    ):
        return None
    recipe.covers_backward = _has_backward_at_risk(call, device)
    return recipe


def _has_backward_at_risk(call: Call, device: torch.device) -> bool:
    specs = {name: x.spec for name, x in call.args.items() if isinstance(x, Operand)}
    if call.is_backward or any(isinstance(x, Number) for x in call.args.values()):
        return False
    plan = decide(describe(Call(call.op, Args(call.args | specs))), device, fast=False)
    return bool(plan.rule or gradients_at_risk(plan))


@interrupt_safe
def _plan(key: Sequence[int], nodes: Sequence[bytes]) -> plans.Plan:
    return plans.plan_for(graph.read_request(key, nodes))


compiler.never_compile(_describe)
