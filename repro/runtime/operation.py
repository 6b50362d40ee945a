"""What an operation tells the machinery about itself, and the table of all operations."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.oracle import Check
from repro.records import Args, Call, Flags
from repro.records.sketch import Sketch
from repro.runtime import settings
from repro.runtime.overlap import storage_address
from repro.runtime.rules import Rule
from repro.system.loaded import Stack

if TYPE_CHECKING:
    import random

    from repro.runtime.plan import Plan

T = TypeVar("T")


class Task(NamedTuple):
    """A call with its values. ``name`` is the ``op`` of its ``Call``."""

    name: str
    args: Args


class Description(NamedTuple):
    """An intercepted call as one task, or as one for each of its results. None is a result not asked for."""

    tasks: Sequence[Task | None]
    finish: Callable[[Tensor], Tensor] | None = None  # what the operator does to its task's result


Shortcut = Callable[[Sequence[Any]], Any]  # runs one kind of call, given the operator's arguments in order


class Target(NamedTuple):
    """What a native kernel's plan needs to know of a GPU."""

    tier: int  # the highest family of kernels that it runs
    shared_bytes: int


class Fit(NamedTuple):
    """The native kernel that would run a call, if any."""

    kernel: str | None = None
    refusal: str | None = None  # why there is none, or only a general one that is slower than torch
    choices: tuple[int, ...] = ()  # its plans that are worth timing against torch, if the call is

    @property
    def tuned(self) -> bool:
        return self.kernel is not None and "general" not in self.kernel


class Declined(RuntimeError):
    """A backend cannot run a call, and has changed nothing. With no message, the call itself is invalid."""


class Draw(Protocol):
    """A source of random choices, which a hunt steers towards those that reach new kernels."""

    rng: random.Random

    def pick(self, name: str, priors: Mapping[T, float]) -> T: ...


class Operation:
    """One kind of computation. ``Operator`` fills in most of this from a torch operator's schema."""

    names: Sequence[str] = ()  # the ``Call.op`` of each of its tasks
    overloads: Sequence[str] = ()  # the operators that the guard hooks for it, such as "aten::mm.out"
    rules: Sequence[Rule] = ()  # the narrowest first, so that a plan names the most exact cause
    compiled_rules: Sequence[Rule] = ()  # further calls that Inductor's own kernels must not run
    # Wrappers for functions of torch._decomp.decompositions, where torch.compile takes the operation apart
    # wrongly. Each gets torch's function, and then the arguments.
    decompositions: Mapping[str, Callable[..., Any]] = {}

    # From torch's call to ours.

    def describe(self, overload: str, args: Args) -> Description | None:
        """None leaves the call to torch, which then refuses it in its own words."""
        raise NotImplementedError

    def validate(self, task: Task) -> None:
        """Raise a ValueError or TypeError that names the cause, if the call cannot be made."""

    def deciding(self, task: Task) -> Iterable[Any]:
        """The arguments, as far as they tell one kind of call from another."""
        return task.args.values()

    def outs(self, task: Task) -> Sequence[str]:
        """The arguments that the task only writes."""
        return ("out",)

    def updated(self, task: Task) -> Sequence[str]:
        """The arguments that it changes in place."""
        return ()

    def vouches_for(self, overload: str) -> bool:
        """Whether torch's kernel is known to be right at any size, so the plain guard need not see it."""
        return False

    # Planning. These are pure functions of a description.

    def fit(self, call: Call, flags: Flags, target: Target | None) -> Fit:
        """With no ``target`` it is for the CPU's kernels."""
        return Fit(refusal="there is no native kernel for this operation")

    def faster_on(self, call: Call, stack: Stack, flags: Flags) -> str | None:
        """The prior: this call's kind, in words, if a tuned native kernel beats torch on that kind."""
        return None

    def is_worth_timing(self, call: Call, flags: Flags) -> bool:
        """Whether a measurement should decide in place of the prior. Such a task only reads its arguments."""
        return False

    def gradient_calls(self, call: Call) -> Sequence[Call]:
        """The calls of its backward pass that can meet a rule which the call itself does not."""
        return ()

    # The backends. Each returns what torch returns, and writes the arguments that torch writes.

    def by_torch(self, task: Task) -> Any:
        raise NotImplementedError

    def split(self, task: Task) -> Any:
        raise NotImplementedError

    def native(self, task: Task, plan: Plan) -> Any:
        raise Declined("there is no native kernel for this operation")

    def shortcut(
        self, overload: str, tasks: Sequence[Task | None], plans: Sequence[Plan | None]
    ) -> Shortcut | None:
        """The quickest way to repeat a call that a native kernel has taken. It must keep no tensor alive."""
        return None

    def by_reference(self, task: Task) -> Any:
        """Slow and sure. ``verify=True`` takes it when no other backend is right."""
        raise Declined("it has no reference that could run it")

    # Checking.

    def snapshot(self, task: Task) -> Task:
        """The task with copies of the tensors that it both reads and overwrites."""
        outs = self.outs(task)
        written = tree_leaves([task.args.get(name) for name in (*outs, *self.updated(task))])
        storages = {storage_address(x) for x in written if isinstance(x, Tensor) and x.numel()}

        def kept(x: Tensor) -> Tensor:
            return x.detach().clone() if storage_address(x) in storages else x.detach()

        args = {name: x if name in outs else tree_map_only(Tensor, kept, x) for name, x in task.args.items()}
        return Task(task.name, Args(args))

    def outputs(self, task: Task, result: Any) -> Sequence[Any]:
        """Everything that a run of the task has written."""
        return (result,)

    def check(self, task: Task, outputs: Sequence[Any]) -> Check:
        """Judge the outputs of any values, within rounding. Raises ``CannotCheck``."""
        raise NotImplementedError

    def proves_nothing(self, task: Task, blank: set[str], blank_result: bool) -> bool:
        """Whether a right result says nothing of the kernel, since these arguments were all zero or NaN."""
        return bool(blank - {"bias"})

    def inputs(self, call: Call, device: torch.device, seed: int, near: Mapping[str, Any]) -> Args:
        """Values for a described call, which depend on nothing but these arguments."""
        raise NotImplementedError

    def after_forward(self, task: Task, run: Callable[[Task], Any]) -> Args:
        """Those inputs, with what only a real forward pass can give its gradient. ``run`` runs a task."""
        return task.args

    def check_own_inputs(self, task: Task, outputs: Sequence[Any], quick: bool = False) -> Check:
        """Judge the outputs of ``inputs``. A ``quick`` check may stop at the first wrong values."""
        return self.check(task, outputs)

    # As plain PyTorch, for cases, hunts and benchmarks.

    def function_of(self, call: Call) -> tuple[str, str]:
        """The module and the name of the most general torch function that makes this call."""
        raise NotImplementedError

    def arguments_like(self, task: Task, like: str) -> tuple[Sequence[Any], dict[str, Any]]:
        """What a function with the signature ``like`` is given."""
        raise NotImplementedError

    def gradient_of(self, task: Task) -> str | None:
        """The argument whose gradient the task is, if autograd has to get it from that function."""
        return None

    # Hunting.

    signatures: Sequence[str] = ()  # what ``repro hunt --like`` calls its forms
    share = 1.0  # of a hunt's calls, relative to the other operations

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch | None:
        """A small random call, of the signature ``like`` if that is given."""
        return None

    def build(self, sketch: Sketch) -> Call:
        raise NotImplementedError

    def accepts(self, call: Call) -> bool:
        """Whether the sizes of a built call suit its options, beyond what a case file's checks say."""
        return True

    def size_names(self, sketch: Sketch) -> Sequence[str]:
        return [f"dimension {axis}" for axis in range(len(sketch.sizes))]

    def measures(self, call: Call) -> dict[str, int]:
        """The elements of each tensor that a hunt may aim at a boundary."""
        return {name: spec.span for name, spec in call.tensors()}

    def growing(self, sketch: Sketch, measure: str) -> Sequence[int]:
        """The sizes that a hunt may enlarge to get there."""
        return range(len(sketch.sizes))

    def cost(self, call: Call, gpu: bool) -> float:
        """How long it takes, in multiply-adds."""
        return call.work


operations: list[Operation] = []
by_name: dict[str, Operation] = {}
by_overload: dict[str, Operation] = {}
ANY = "*"  # the name of the operation that takes every operator which no other one does


def operation_for(name: str) -> Operation:
    return by_name.get(name) or by_name[ANY]


def register(operation: Operation) -> Operation:
    """Add an operation to the table. The guard, the audit, the hunt and the cases then know it."""
    if not isinstance(operation, Operation):
        raise TypeError(f"expected an instance of repro.Operator, got {operation!r}")
    if taken := [name for name in operation.overloads if name in by_overload]:
        raise ValueError(f"{taken[0]} is already registered, by {type(by_overload[taken[0]]).__name__}")
    operations.append(operation)
    by_name.update(dict.fromkeys(operation.names, operation))
    by_overload.update(dict.fromkeys(operation.overloads, operation))
    settings.announce_change()
    return operation
