"""One run of a program under ``torch.compile``, and its check. For a single call, ``trial.py`` does this.

An audit judges each kernel. The results are compared with eager torch's too, since decompositions and
pattern passes have changed the graph before the audit sees it.
"""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import repro
from repro.cases import instruments, trial
from repro.cases.target import Target
from repro.oracle import CannotCheck, boxes, checking
from repro.oracle.inputs import fill_reals
from repro.oracle.table import Reference
from repro.oracle.tracing import by_definitions
from repro.process.worker import announce
from repro.records import FLOATS, Args, Call, Cut, Setup, Status, Trial, signature
from repro.records.functions import ANY_FUNCTION
from repro.records.summary import Summary
from repro.runtime.operation import operation_for

_NOISE = 1e-6  # what is left where terms cancel
_FAR = 16  # times the error that counts as close


class _Program:
    """A setup's program as a function, with its inputs and the reference for its results."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self._setup, self._device, self._spelling = setup, device, operation_for(setup.call.op).function
        self.weights: list[Tensor] = []  # the gradient of each result, if the program has a backward pass
        if setup.call.args.get("backward"):
            blanks = self._arguments(Call(setup.call.op, signature.on_meta(setup.call.args)))
            for number, y in enumerate(self.function()(*blanks)):
                self.weights.append(torch.empty(y.shape, dtype=torch.bfloat16, device=device))
                fill_reals(self.weights[-1], setup.seed + 2 * number + 1)

    def _source(self, wide: str) -> str:
        return self._spelling.source(self._setup.call, wide)

    def _arguments(self, call: Call) -> Sequence[Tensor]:
        return self._spelling.arguments(call, "")[0]

    def function(self, wide: str = "") -> Callable[..., list[Tensor]]:
        """The source is made of our own templates, and holds no text of a file's."""
        exec(self._source(wide), names := {"__name__": __name__, "torch": torch, "F": F})
        return names["program"]  # type: ignore[return-value]

    def inputs(self) -> Sequence[Tensor]:
        """New ones for each run, since it may write to them."""
        return self._arguments(trial.inputs_of(self._setup, self._device))

    def results(self, function: Callable[..., list[Tensor]], inputs: Sequence[Tensor]) -> list[Tensor]:
        """What it returns, and then any gradients."""
        inputs = [x.detach().requires_grad_(bool(self.weights) and x.is_floating_point()) for x in inputs]
        with torch.enable_grad():
            results = function(*inputs)
        if ends := [at for at, y in enumerate(results) if y.requires_grad]:
            outputs, weights = [results[at] for at in ends], [self.weights[at].to(results[at]) for at in ends]
            leaves = [x for x in inputs if x.requires_grad]
            results += torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
        return [y.detach() for y in results]

    def fault_in(self, number: int, got: Tensor, eager: Tensor) -> str | None:
        """What is wrong with one result. Raises ``CannotCheck`` if it is in doubt."""
        if (got.shape, got.dtype) != (eager.shape, eager.dtype):
            return f"it is {got.dtype} {tuple(got.shape)}, expected {eager.dtype} {tuple(eager.shape)}"
        if _is_close(got, eager):
            return None
        got = got.where(eager.isfinite(), eager)  # after an overflow, any value is fair
        inputs, wide = self.inputs(), self.function("float64")

        def reference(call: Call) -> Tensor:
            copies = [x.clone() for x in call.args.args[: len(inputs)]]
            return by_definitions(self.results, wide, copies)[number]  # type: ignore[no-any-return]

        # The bound follows the narrowest dtype of the arguments, so the dtype of each cast gets one.
        casts = [getattr(torch, name) for name in FLOATS if f"torch.{name}" in self._source("")]
        blanks = [got.new_zeros((), dtype=dtype) for dtype in casts]
        call = Call(ANY_FUNCTION, Args(args=[*inputs, *blanks], kwargs={}))
        roundings = 2 * len(self._setup.call.args.steps) * (2 if self.weights else 1)
        whole = Reference(function=reference, cut=lambda _: Cut(()), judged=(), roundings=roundings)
        try:
            if (check := checking.check(call, [got], whole)).ok:
                return None
            if checking.check(call, [eager], whole).ok:
                return check.summary()
        except CannotCheck:  # as when it is too large for the oracle. Then only a gross error can be told
            if _is_close(got, eager, _FAR):
                return None
            with repro.guard():
                inputs = [x.double() if x.is_floating_point() else x for x in inputs]
                exact = self.results(wide, inputs)[number]
            if _is_close(eager, exact) and not _is_close(got, exact, _FAR):
                return "it is far from float64's, and eager torch's is close"
            raise
        raise CannotCheck("eager torch is outside the bound too")


def _is_close(got: Tensor, expected: Tensor, times: float = 1) -> bool:
    if not got.is_floating_point():
        return torch.equal(got, expected)
    relative = times * max(torch.finfo(got.dtype).eps, 1e-5)
    for box in boxes.runs(got.shape, boxes.slab(got.device)):
        ours, theirs = got[box].double(), expected[box].double()
        typical = float(theirs.abs().nan_to_num(0, 0, 0).median())
        if not torch.allclose(ours, theirs, relative, relative * typical + _NOISE, equal_nan=True):
            return False
    return True


def run(setup: Setup, device: str, target: Target, **_: Any) -> Trial:
    if target.function or target.backend not in ("torch", "guard"):
        raise ValueError(f"a program runs on torch or under the guard, not on {target}")
    place, guarded = torch.device(device), target.backend == "guard"
    if refusal := trial.begin(setup, place):
        return refusal
    program = _Program(setup, place)
    with setup.flags.applied(), warnings.catch_warnings(), tempfile.TemporaryDirectory() as cases:
        warnings.simplefilter("ignore")
        with repro.guard():  # a large eager call may be wrong itself
            eager = program.results(program.function(), program.inputs())
        inputs, dynamic = program.inputs(), bool(setup.call.args.get("dynamic"))
        instruments.synchronize(place)
        torch.compiler.reset()
        announce(stage="call")
        with repro.guard() if guarded else repro.audit(cases) as watcher:
            vars(watcher).update(tries=0)  # the case has a script of its own
            compiled = torch.compile(
                program.function(), fullgraph=True, dynamic=dynamic, mode=setup.compile_mode
            )
            got = program.results(compiled, inputs)
            instruments.synchronize(place)
        announce(stage="check")
        del inputs
        verdict = _verdict(program, got, eager, watcher.summary(), guarded)
    trial.spoil([got, eager])
    return verdict


def _verdict(
    program: _Program, got: list[Tensor], eager: list[Tensor], seen: Summary, guarded: bool
) -> Trial:
    kernels = [f"{finding.call}: {finding.evidence}" for finding in seen.findings]
    if kernels and not guarded:
        return Trial(Status.WRONG, f"the kernel {kernels[0]}")
    notes = [f"the guard found a wrong kernel, {each}" for each in kernels]
    notes += dict.fromkeys(f"not checked alone: {each.call}, since {each.reason}" for each in seen.unchecked)
    if len(got) != len(eager):
        return Trial(Status.WRONG, f"it gives {len(got)} results and gradients, expected {len(eager)}")
    doubt = None
    for number, pair in enumerate(zip(got, eager, strict=True)):
        try:
            if fault := program.fault_in(number, *pair):
                return Trial(Status.WRONG, "; ".join([f"result {number}: {fault}", *notes]))
        except CannotCheck as error:
            doubt = f"a result differs from eager torch's, but {error}"
    status = Status.NOT_RUN if doubt else Status.RIGHT
    return Trial(status, "; ".join([doubt or "all results are within rounding", *notes]))
