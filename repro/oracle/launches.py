"""The tests of ``reruns`` for a launch of a Triton kernel.

There are no slices: nothing says how a launch's grid and integers follow from the sizes of its tensors.
"""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any

from torch import Tensor

from repro.internals.dispatcher import tree_leaves
from repro.oracle import reruns
from repro.oracle.outcome import CannotCheck
from repro.oracle.reruns import TWICE, WRITTEN, Outcome, difference
from repro.records.signature import tensors_of

Arguments = Mapping[str, Any]


def names_in(kernel: Any, arguments: Arguments) -> set[str]:
    """Every name that the kernel's code mentions, or the code of a Triton function that it calls."""
    names: set[str] = set()
    found = [kernel, *arguments.values()]
    for function in (each.fn for each in found if is_kernel(each)):
        names.update(own := function.__code__.co_names)
        known = [*map(function.__globals__.get, own), *(x.cell_contents for x in function.__closure__ or ())]
        known += [vars(x).get(name) for x in known if isinstance(x, ModuleType) for name in own]
        found += [x for x in known if is_kernel(x) and not any(x is each for each in found)]
    return names


def is_kernel(x: Any) -> bool:
    return type(x).__module__.startswith("triton.") and hasattr(getattr(x, "fn", None), "__code__")


def refusal(kernel: Any, arguments: Arguments) -> str | None:
    """Why it must not run again."""
    names = names_in(kernel, arguments)
    if "philox" in names:
        return "it may be random"
    if names & {"pointer_type", "inline_asm_elementwise"} or getattr(kernel, "pre_run_hooks", None):
        return "it may change other state"
    others = (x for x in tree_leaves(dict(arguments)) if not isinstance(x, Tensor))
    if any(hasattr(x, "data_ptr") or hasattr(x, "base") for x in others):
        return "it takes a tensor that cannot be copied"
    return reruns.refusal(arguments)


def examine(
    launch: Callable[[Arguments], Any],
    kernel: Any,
    before: Arguments,
    after: Arguments,
    fresh: Collection[str],
) -> Outcome:
    """``before`` has copies of the arguments from before the launch."""

    def with_fresh_memory(poisoned: bool) -> list[Tensor]:
        mine = reruns.copied(before)
        outputs = [reruns.fill(mine[name], poisoned) for name in fresh]
        launch(mine)
        return outputs

    # Indices may say which part to write, as for a cache.
    tensors = {name: x for name, x in before.items() if isinstance(x, Tensor)}
    fresh = [name for name in fresh if name in tensors]
    if any(not x.is_floating_point() and x.itemsize > 1 for name, x in tensors.items() if name not in fresh):
        fresh = []
    pairs = zip(with_fresh_memory(True), with_fresh_memory(False), strict=True) if fresh else ()
    gaps = [difference([a], [b]) for a, b in pairs]
    launch(again := reruns.copied(before))
    has_atomics = any(name.startswith("atomic_") for name in names_in(kernel, before))
    unsteady = difference(tensors_of(after), tensors_of(again), again.values() if has_atomics else ())
    if unsteady is not None:
        if has_atomics:
            raise CannotCheck("its results differ from run to run, which its atomics may explain")
        return reruns.failed(TWICE, unsteady)
    # A tensor that is not written at all is one that this launch has no use for, or adds to.
    for name, gap in zip(fresh, gaps, strict=True):
        if gap is not None and gap.wrong < gap.total:
            return Outcome(f"{reruns.failed(WRITTEN, gap).text} in {name}", True, unwritten=name)
    written = [name for name, gap in zip(fresh, gaps, strict=True) if gap is None]
    return reruns.passed(TWICE, *(f"all of {name} written" for name in written))


def fresh_arguments(frame: FrameType, names: Sequence[str]) -> list[str]:
    """Those that the launching code gets from an ``empty`` of torch's, and that only this launch can write.

    No tensor tells where it came from, so this reads the source. Where in doubt, a tensor is not fresh.
    """

    def holds_launch(node: Any) -> bool:
        return bool(getattr(node, "lineno", 0) <= frame.f_lineno <= getattr(node, "end_lineno", 0))

    try:
        file = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
    except SyntaxError:
        return []
    around = list(filter(holds_launch, ast.walk(file)))  # from the outermost
    calls = [x for x in around if isinstance(x, ast.Call) and isinstance(x.func, ast.Subscript)]
    if not calls or any(isinstance(x, ast.Starred) for x in calls[0].args):
        return []
    function, scope = (
        [file, *(x for x in around if isinstance(x, kinds))][-1]
        for kinds in (ast.FunctionDef, ast.FunctionDef | ast.For | ast.While | ast.ListComp)
    )

    def is_fresh(variable: str) -> bool:
        def mentions(node: ast.AST) -> bool:
            return any(isinstance(x, ast.Name) and x.id == variable for x in ast.walk(node))

        # Every statement but those that merely read it, and every slice of it.
        uses = [
            x
            for x in ast.walk(function)
            if (isinstance(x, ast.Expr | ast.AugAssign) and not holds_launch(x) and mentions(x))
            or (isinstance(x, ast.Subscript) and ast.unparse(x.value) == variable)
            or (isinstance(x, ast.Assign) and any(map(mentions, x.targets)))
            or (isinstance(x, ast.Assign) and ast.unparse(x.value) == variable)
        ]
        uses = [x for x in uses if not re.match(r"print\(|\w+\.save_for_backward", ast.unparse(x))]
        allocates = len(uses) == 1 and re.match(rf"{variable} = [\w.]*empty\w*\(", ast.unparse(uses[0]))
        return bool(allocates) and uses[0] in ast.walk(scope)

    given = [*zip(names, calls[0].args, strict=False), *((x.arg, x.value) for x in calls[0].keywords)]
    return [name for name, x in given if name and isinstance(x, ast.Name) and is_fresh(x.id)]
