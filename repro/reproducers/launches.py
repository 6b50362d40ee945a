"""A launch of a Triton kernel, with the source of the kernel and of all that it mentions."""

from __future__ import annotations

import ast
import inspect
import textwrap
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from torch import Tensor

from repro.oracle.launches import is_kernel
from repro.reproducers.drafts import Draft
from repro.reproducers.scripts import as_number


class _Sources:
    """A name of the kernel's is changed if it would hide another, or one of the script's own."""

    def __init__(self) -> None:
        self.imports: list[str] = []
        self.constants: list[str] = []
        self.functions: list[str] = []
        self._names: dict[tuple[str, int], str] = {}

    def spelled(self, x: Any) -> str:
        """A ``ValueError`` says that it cannot be."""
        if is_kernel(x):
            return self._name(x.fn.__name__, x)
        if isinstance(x, tuple):
            return f"({''.join(f'{self.spelled(each)}, ' for each in x)})"
        if x is None or type(x) in (bool, int, float, str):
            return repr(as_number(x) if isinstance(x, float) else x)
        if type(x).__module__.startswith("triton.") and type(x).__name__ == "constexpr":
            return f"triton.language.constexpr({self.spelled(x.value)})"
        if type(x).__module__.startswith("triton.") and type(x).__name__ == "dtype":
            return f"triton.language.dtype({x.name!r})"
        raise ValueError(f"a {type(x).__name__} cannot be written as source")

    def _name(self, name: str, x: Any) -> str:
        if (key := (name, id(x))) in self._names:
            return self._names[key]
        taken = {
            "call",
            "flat",
            "inputs",
            "main",
            "outputs",
            "saved",
            "signal",
            "sys",
            "tensor",
            "torch",
            "DEVICE",
        }
        while name in taken or name in self._names.values():
            name += "_"
        self._names[key] = name
        if isinstance(x, ModuleType):
            self.imports += [f"import {x.__name__} as {name}"] * (name != "triton")
        elif is_kernel(x) and not x.fn.__module__.startswith("triton."):
            self._add_function(name, x.fn)
        elif hasattr(getattr(x, "fn", x), "__name__") and (
            home := getattr(getattr(x, "fn", x), "__module__", "")
        ).startswith("triton."):
            self.imports.append(f"from {home} import {getattr(x, 'fn', x).__name__} as {name}")
        else:
            self.constants.append(f"{name} = {self.spelled(x)}")
        return name

    def _add_function(self, name: str, function: Any) -> None:
        [tree] = ast.parse(textwrap.dedent(inspect.getsource(function))).body
        assert isinstance(tree, ast.FunctionDef)
        tree.name, tree.decorator_list = name, []
        known = function.__globals__ | inspect.getclosurevars(function).nonlocals
        for node in ast.walk(tree):
            if (
                isinstance(node, ast.Name)
                and node.id in known
                and node.id not in function.__code__.co_varnames
            ):
                node.id = self._name(node.id, known[node.id])
        self.functions.append(ast.unparse(tree))


def of_launch(kernel: Any, arguments: Mapping[str, Any], unwritten: str) -> Draft:
    """``unwritten`` names the tensor that the launch leaves partly as it was, if that is its fault."""
    sources, others = _Sources(), dict[str, str]()
    tensors: dict[str, Tensor] = {}
    first_names: dict[object, str] = {}  # of each tensor, which several arguments may share
    for name, x in arguments.items():
        if isinstance(x, Tensor):
            first = first_names.setdefault((x.data_ptr(), x.dtype, x.shape, x.stride()), name)
            if first == name:
                tensors[name] = x
            else:
                others[name] = f"given[{first!r}]"
        elif name not in ("grid", "warmup"):
            others[name] = sources.spelled(x)
    grid = arguments["grid"]
    return Draft.of(
        tensors,
        template="launch.py.jinja",
        kernel=sources.spelled(kernel),
        grid=tuple(map(int, grid(dict(arguments)) if callable(grid) else grid)),
        others=others,
        unwritten=unwritten,
        imports=sources.imports,
        constants=sources.constants,
        functions=sources.functions,
        repeats=True,
        compares=False,
    )
