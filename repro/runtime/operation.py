"""An operation is a record of small parts, and the table holds all operations."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx

from repro.internals.dispatcher import has_kernel
from repro.records import Call, signature
from repro.runtime import settings
from repro.runtime.draws import Draws
from repro.runtime.native import Native
from repro.runtime.rules import Rule

ANY = "*"  # the operator of the operation that takes all which no other one does

Run = Callable[[Call], Any]  # it returns what torch returns, and writes the arguments that torch writes
Spread = tuple[Sequence[Any], dict[str, Any]]  # positional and keyword arguments


def by_operator(call: Call) -> Any:
    return signature.of(call.op)(call.args)


class Parts(NamedTuple):
    """An intercepted call as one call for each of its results. None is a result that was not asked for."""

    calls: Sequence[Call | None]
    finish: Callable[[Tensor], Tensor] | None = None  # what the operator then does to a single result


@dataclass(frozen=True)
class Function:
    """How plain PyTorch makes a call, for cases, hunts and benchmarks."""

    named: Callable[[Call], tuple[str, str]] = lambda call: ("torch", f"ops.{call.op}")  # module and name
    # The arguments for a function that has the signature of the given name.
    arguments: Callable[[Call, str], Spread] = lambda call, like: signature.of(call.op).spread(call.args)
    parameters: Mapping[str, str] = field(default_factory=dict)  # of each such signature that is no schema
    gradient: Callable[[Call], str | None] = lambda call: None  # the argument, if the call is its gradient
    script: str = ""  # the template under repro/ops of a reproducer that needs only torch
    # Of a program: the source of a function of its tensors. A dtype's name makes all casts go to that dtype.
    source: Callable[[Call, str], str] = lambda call, wide: ""


@dataclass(frozen=True)
class Compiled:
    """What the guard changes under ``torch.compile``, beyond hiding the calls that a rule forbids."""

    rules: Sequence[Rule] = ()  # further calls that Inductor's own kernels must not run
    has_templates: bool = False  # max-autotune writes kernels of its own for it
    # Wrappers for functions of torch's decompositions that are wrong. Each gets torch's function first.
    decompositions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    mend: Callable[[fx.Graph], None] | None = None  # changes a graph whose kernels would crash
    rewrite: Callable[[fx.Graph], None] | None = None  # changes a graph for speed, under fast=True
    # The GPU's time for a node of Dynamo's graph that is a call of this operation. No compiler shortens it.
    least_seconds: Callable[[fx.Node], float] = lambda node: 0.0


@dataclass(eq=False)
class Operation:
    """Only ``operators`` is needed. The right results are not here, but in repro/oracle."""

    # The ``op`` of each of its calls. A name with no dot, such as "cumsum", stands for all forms of it.
    operators: Sequence[str]
    rules: Sequence[Rule] = ()  # the narrowest first, so that a plan names the most exact cause
    split: Run | None = None  # usually a ``Splitter``
    native: Native | None = None
    draws: Draws | None = None
    # The described calls of a call's backward pass that can meet a rule which the call itself does not.
    gradients: Callable[[Call], Sequence[Call]] = lambda call: ()
    prepare: Callable[[Call, int], None] = lambda call, seed: None  # makes a case's random inputs valid
    # A case's gradient with what only a real forward pass can give it. It gets a way to run that pass.
    after_forward: Callable[[Call, Run], Call] = lambda call, run: call
    function: Function = field(default_factory=Function)
    compiled: Compiled = field(default_factory=Compiled)
    # None leaves the call to torch, which runs no kernel or refuses it in its own words.
    parts: Callable[[Call], Parts | None] = lambda call: Parts([call])
    validate: Callable[[Call], object] = lambda call: None  # raises a ValueError or TypeError with the cause
    by_torch: Run = by_operator
    ignores_numbers: bool = False  # its rules read no scalar, so a new learning rate is no new kind of call
    hooked: bool = True  # whether the guard looks at its calls
    is_safe: Callable[[str], bool] = lambda overload: False  # the sweep finds the kernel right at any size

    def __post_init__(self) -> None:
        forms = ([name] if "." in name or name == ANY else signature.forms(name) for name in self.operators)
        self.operators = [op for each in forms for op in each]


operations: list[Operation] = []
by_name: dict[str, Operation] = {}
by_overload: dict[str, Operation] = {}  # the hooked operators, by the dispatcher's names


def operation_for(op: str) -> Operation:
    return by_name.get(op) or by_name[ANY]


def hooked_by(overload: str) -> Operation:
    return by_overload.get(overload) or by_name[ANY]


def vouches_for(overload: str) -> bool:
    """Whether torch's kernel is known to be right at any size, so the plain guard need not see it."""
    return not hooked_by(overload).rules and by_name[ANY].is_safe(overload)


def add(operation: Operation) -> Operation:
    """Put an operation in the table. The guard, the audit, the hunt and the cases then know it."""
    if taken := [op for op in operation.operators if op in by_name]:
        raise ValueError(f"{taken[0].replace('.', '::', 1)} is already registered")
    operations.append(operation)
    by_name.update(dict.fromkeys(operation.operators, operation))
    for overload in (op.replace(".", "::", 1) for op in operation.operators if operation.hooked):
        if has_kernel(overload, "CUDA") or not has_kernel(overload, "CompositeImplicitAutograd"):
            by_overload[overload] = operation
    settings.announce_change()
    return operation
