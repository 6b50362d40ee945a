"""The steps of a compiled or fused kernel, as the source of a function."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_map_only
from repro.oracle.programs import ITEM, LAY_OUT, Program, Result, Step
from repro.oracle.tracing import OnKernels
from repro.records import Args, Call, signature
from repro.reproducers.drafts import Draft
from repro.reproducers.scripts import as_number

_WIDENED = (torch.float16, torch.bfloat16, torch.float32)  # in the run that is the reference
_TAKE_NUMBERS = ("add", "sub", "mul", "div")


def of_program(program: Program, results: Sequence[int], **variables: Any) -> Draft:
    """``variables`` has ``is_fused`` and ``is_dynamic``. The steps must be torch's own operators."""
    names = {number: f"x{at}" for at, number in enumerate(program.inputs)}
    inputs = {names[number]: x for number, x in program.inputs.items()}
    names |= {number: f"v{at}" for at, number in enumerate(program.steps)}
    casts, devices = set[str](), {x.device.type for x in inputs.values()}

    def spelled(x: Any, may_widen: bool) -> str:
        if isinstance(x, Result):
            return names[x.step]
        if isinstance(x, list | tuple):
            return f"[{', '.join(spelled(each, may_widen) for each in x)}]"
        if isinstance(x, Tensor):  # a constant of the code
            items, device = spelled(x.tolist(), False), spelled(x.device, False)
            return f"torch.tensor({items}, dtype={x.dtype}, device={device})"
        if isinstance(x, torch.device):
            devices.add(x.type)
            return "'cpu'" if x.type == "cpu" else "DEVICE"
        if may_widen and x in _WIDENED:
            casts.add(name := str(x).removeprefix("torch."))
            return name
        return repr(as_number(x) if isinstance(x, float) else x)

    def source(step: Step) -> str:
        args = {name: spelled(x, step.op != "aten.view.dtype") for name, x in step.args.items()}
        if step.op == ITEM:
            return "{}[{}]".format(*args.values())
        if step.op == LAY_OUT:
            return "{input}.new_empty_strided({input}.shape, {strides}).copy_({input})".format(**args)
        own = signature.of(step.op)
        given = [(name, each) for name, each in zip(own.names, own.arguments, strict=True) if name in args]
        listed = (
            f"{each.name}=" * each.kwarg_only + args[name]
            for name, each in given
            if not (each.kwarg_only and step.args[name] is None)
        )
        return f"torch.ops.{step.op}({', '.join(listed)})"

    lines = [f"{names[number]} = {source(step)}" for number, step in program.steps.items()]
    lines.append(f"return [{', '.join(names[number] for number in results)}]")
    dtypes = sorted({*casts, *(str(x.dtype) for x in inputs.values())})
    # Inductor defines some operators of `prims` itself.
    is_inductors = any(step.op.startswith("prims.") for step in program.steps.values())
    modules = ["repro"] if variables["is_fused"] else ["torch._inductor.inductor_prims"] * is_inductors
    given = {"lines": lines, "casts": sorted(casts), "dtypes": " ".join(dtypes), "modules": modules}
    return Draft.of(inputs, template="program.py.jinja", on_gpu="cuda" in devices, **given, **variables)


def _memory(x: Tensor) -> Hashable:
    return x.data_ptr(), x.dtype, x.shape, x.stride()


class _Listing(OnKernels):
    """A view that equals an earlier result is no step."""

    def __init__(self, inputs: Mapping[int, Tensor]) -> None:
        super().__init__()
        self.steps: dict[int, Step] = {}
        self.numbers = {_memory(x): number for number, x in inputs.items()}
        self._first, self._kept = (
            max(inputs, default=0) + 1,
            list[Tensor](),
        )  # so that no memory is used twice

    def run(self, call: Call, kernel: Callable[[], Any]) -> Any:
        def named(x: Tensor) -> Any:
            if _memory(x) in self.numbers:
                return Result(self.numbers[_memory(x)])
            return x.tolist() if call.family in _TAKE_NUMBERS and x is call.args.get("other") else x

        result, args = kernel(), Args(tree_map_only(Tensor, named, dict(call.args)))
        if _memory(result) not in self.numbers and call.family != "lift_fresh":
            self.numbers[_memory(result)] = number = self._first + len(self.steps)
            self.steps[number] = Step(call.op, args, result.dtype)
            self._kept.append(result)
        return result


def in_operators(program: Program, result: int) -> tuple[Program, int]:
    """The operators that run when a program with steps of its own does, and the one that gives the result."""
    with _Listing(program.inputs) as listing:
        last = program.results([result])[result]
    number = listing.numbers[_memory(last)]
    return Program(listing.steps, program.inputs, program.execute).only_for(number), number
