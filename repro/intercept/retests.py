"""What an audit does with a kernel that has no reference: another library's operator, or a Triton launch.

It runs the kernel again on copies. A failed test is a finding, but a call that passes stays unchecked.
"""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.intercept import inspection, layers
from repro.intercept.ledger import Ledger, is_capturing
from repro.intercept.state import Audit, WrongResultWarning, announce, state
from repro.internals import compiler, patches
from repro.internals.dispatcher import tree_leaves, without_modes
from repro.internals.threads import bypass, interrupt_safe, is_bypassed, no_torch_function
from repro.oracle import CannotCheck, effects, launches, opaque, reruns
from repro.oracle.reruns import Outcome
from repro.records import Call
from repro.records.signature import tensors_of
from repro.records.summary import Finding, Unchecked
from repro.reproducers.launches import of_launch
from repro.runtime.plan import Plan
from repro.runtime.prediction import holds_large

WithScript = Callable[[Any, Finding, Outcome], Finding]

_CAPTURED = "it first ran while a CUDA graph was captured"
before_launch: list[Callable[[], None]] = []  # of any Triton kernel, once `watch_launches` has been called


class _Retest:
    """Made before the kernel runs. ``refusal`` says why it will not run again."""

    def __init__(self, kind: Hashable, call: str, ledgers: Sequence[Ledger], is_captured: bool) -> None:
        self._kind, self._text, self._ledgers = kind, call, ledgers
        self._wrong_before = sum(ledger.wrong for ledger in ledgers)
        self.refusal, self.is_final = _CAPTURED if is_captured else None, not is_captured

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """No watcher sees these steps, and their failure leaves the call unjudged."""
        try:
            with no_torch_function(), without_modes(), bypass(autocast=True), torch.no_grad():
                yield
        except Exception as error:  # any kernel can come here, and the model's run must go on
            reason = str(error) if isinstance(error, CannotCheck) else f"testing it failed with {error!r}"
            self.refusal = reason.partition("\n")[0][:200]

    def conclude(self, examine: Callable[[], Outcome], tensors: Any, with_script: WithScript) -> None:
        """``with_script`` has an audit write the script of a finding."""
        outcome, layer = None, layers.current()
        with self.attempt():
            outcome = None if self.refusal else examine()
        outcome = outcome or Outcome(f"it has no reference, and {self.refusal}")
        text, is_wrong = outcome.text, outcome.is_wrong
        # The kernel may call another one, whose fault has then been reported already.
        is_news = is_wrong and sum(ledger.wrong for ledger in self._ledgers) == self._wrong_before
        for ledger in self._ledgers:
            ledger.done.update([(self._kind, "torch")] if self.is_final or is_wrong else [])
            ledger.wrong += is_wrong
            if is_wrong:
                ledger.checked.add(self._kind)
                ledger.unchecked.pop(self._kind, None)
            elif self._kind not in ledger.checked:
                ledger.unchecked[self._kind] = Unchecked(layer, self._text, text, holds_large(tensors))
        finding, audits = Finding(layer, self._text, text, None), state.audits if is_news else ()
        audits = tuple(x for x in audits if x.ledger in self._ledgers and not x.has(finding))
        for audit in audits:
            own = finding
            with self.attempt():
                own = with_script(audit, finding, outcome)
            audit.findings.append(own)
        announce()
        if audits:
            warnings.warn(f"repro: {own}", WrongResultWarning, stacklevel=2)


class OperatorRetest(_Retest):
    def __init__(self, call: Call, plan: Plan, ledgers: Sequence[Ledger]) -> None:
        super().__init__(plan.kind, str(plan.call), ledgers, is_capturing(plan))
        self._call = call
        with self.attempt():
            self.refusal = self.refusal or opaque.refusal(call)
            if not self.refusal:
                self._random_state = opaque.random_state(call)
                self._before = opaque.snapshot(call)

    def finish(self, result: Any) -> None:
        """Call it under the model's own autocast, which the kernel has run under."""
        outputs = effects.outputs(self._call, result)

        def examine() -> Outcome:
            if opaque.random_state(self._call) != self._random_state:
                raise CannotCheck("it may be random")
            if not tensors_of(outputs) or not tensors_of(self._call.args):
                raise CannotCheck("it may change other state")
            if blank := inspection.blank_inputs(self._before, outputs):
                self.is_final = False
                for ledger in self._ledgers:
                    ledger.blank[self._kind] = blank
            return opaque.examine(self._before, outputs)

        self.conclude(
            examine,
            [*self._call.args.values(), *outputs],
            lambda audit, finding, _: audit.with_retest_script(finding, self._before),
        )


def _launch(run: Callable[..., Any], kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    for notify in before_launch:
        notify()
    if not state.audits or kwargs.get("warmup") or is_bypassed():
        return run(kernel, *args, **kwargs)
    return _audited_launch(run, kernel, args, kwargs)


@interrupt_safe
def _audited_launch(run: Callable[..., Any], kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    kind = (kernel.fn, *map(_kind_of, tree_leaves(arguments)))
    ledgers = [x.ledger for x in state.audits if x.ledger.is_new_or_due(kind)]
    caller = _caller() if ledgers and len(args) <= len(kernel.arg_names) else None
    if caller is None:
        return run(kernel, *args, **kwargs)
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    shapes = (f"{name} {str(x.dtype).removeprefix('torch.')} {tuple(x.shape)}" for name, x in tensors.items())
    is_captured = any(x.is_cuda for x in tensors.values()) and torch.cuda.is_current_stream_capturing()
    retest = _Retest(kind, f"{kernel.fn.__name__} in Triton, {', '.join(shapes)}", ledgers, is_captured)
    with retest.attempt():
        retest.refusal = retest.refusal or launches.refusal(kernel, arguments)
        before = {} if retest.refusal else reruns.copied(arguments)
    result = run(kernel, *args, **kwargs)

    def examine() -> Outcome:
        fresh = launches.fresh_arguments(caller, kernel.arg_names)
        return launches.examine(lambda given: run(kernel, **given), kernel, before, arguments, fresh)

    def with_script(audit: Audit, finding: Finding, outcome: Outcome) -> Finding:
        return audit.with_kernel_script(finding, lambda: of_launch(kernel, before, outcome.unwritten))

    retest.conclude(examine, list(tensors.values()), with_script)
    return result


def _kind_of(x: Any) -> object:
    """A number such as a step or a position changes with each launch, so only its magnitude counts."""
    if isinstance(x, Tensor):
        return x.shape, x.stride(), x.dtype, x.device
    if isinstance(x, int):
        return x if x < 16 else (x.bit_length(),)
    return x if isinstance(x, str) else getattr(x, "fn", type(x))


def _caller() -> Any:
    """The frame that launches the kernel. None for a trial run of Triton's autotuner, or for Inductor."""
    frame: Any = sys._getframe()
    while (module := frame.f_globals.get("__name__") or "").partition(".")[0] in ("repro", "triton", "torch"):
        if frame.f_code.co_name == "kernel_call" or "._inductor." in module or not (frame := frame.f_back):
            return None
    return frame


class _TritonImports:
    """An import finder that finds nothing. It wraps the launches while Triton is being imported."""

    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        for patch in patches.TRITON_LAUNCHES if name.startswith("triton.") else ():
            patch.wrap(_launch)


def watch_launches() -> None:
    """From now on, and also if Triton is imported only later."""
    _TritonImports.find_spec("triton.")
    if _TritonImports not in sys.meta_path:
        sys.meta_path.insert(0, _TritonImports)


compiler.never_compile(_launch)
