"""Runs torch code on float64 tensors without the kernel that is being judged.

Primitive operators on a CPU run in numpy. So does the judged operator on any device, or else it runs as
torch's decomposition of it into others. With ``noise``, each step is off by a random relative error, which
shows how far a fair kernel's rounding can move the result.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from repro.oracle.primitives import OWN_DTYPE, PRIMITIVES

_WRITES_ONLY = ("copy", "fill", "zero")
_COMPLEX = ("_fft", "copy", "add", "sub", "mul", "div", "neg", "abs", "sum", "cat")  # as in numpy


def family(operator: Any) -> str:
    """The name that an operator shares with its in-place and ``out=`` forms."""
    name = operator._schema.name.partition("::")[2]
    return str(name if name.endswith("__") else name.removesuffix("_"))


def perturbed(values: Tensor, noise: float, rng: np.random.Generator) -> Tensor:
    if not noise or not (values.is_floating_point() or values.is_complex()):
        return values
    generator = torch.Generator(values.device).manual_seed(int(rng.integers(2**31)))
    factors = torch.empty(values.shape, dtype=torch.float64, device=values.device)
    return values * (1 + noise * factors.uniform_(-1, 1, generator=generator))


class Interpreter(TorchDispatchMode):
    def __init__(self, judged: Container[str] = (), noise: float = 0.0, seed: int = 0) -> None:
        super().__init__()
        self._judged, self._noise, self._rng = judged, noise, np.random.default_rng(seed)
        self._expanding: list[Any] = []
        self.used_judged_kernel = False  # there was no other way

    # torch's own two also set variables of the whole process, which two threads at once leave set.
    def __enter__(self) -> Interpreter:
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, family(func)
        if func.is_view or name.startswith(("empty", "_local_scalar")):
            return func(*args, **kwargs)
        if func.namespace == "aten" and name in PRIMITIVES:
            with contextlib.suppress(TypeError, ValueError, IndexError):  # a form that numpy lacks
                return self._by_numpy(func, name, args, kwargs)
        if steps := self._steps(func, name):
            self._expanding.append(func)
            try:
                with self:
                    return steps(*args, **kwargs)
            finally:
                self._expanding.pop()
        self.used_judged_kernel |= name in self._judged
        return func(*args, **kwargs)

    def _steps(self, func: Any, name: str) -> Any:
        """A function that does the operator's work with other operators, if one is wanted."""
        if func.namespace == "prims":
            return getattr(func, "impl_aten", None)
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeImplicitAutograd"):
            return func.decompose
        if name not in self._judged or func in self._expanding:
            return None
        from torch._decomp import decomposition_table

        return decomposition_table.get(func)

    def _rounded(self, x: np.ndarray) -> np.ndarray:
        """A whole number may be a position, which noise would move to its neighbour."""
        if not self._noise or x.dtype.kind != "f":
            return x
        factors = 1 + self._noise * self._rng.uniform(-1, 1, x.shape)
        return np.where((x == x.round()) & (abs(x) < 2**24), x, x * factors)

    def _by_numpy(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        device = next((x.device for x in tensors if not x.is_cpu), None)
        if not tensors or (device and name not in self._judged):
            raise TypeError
        if any(x.is_complex() for x in tensors) and not name.startswith(_COMPLEX):
            raise TypeError
        outs = [kwargs[each.name] for each in func._schema.arguments if each.is_out]
        written = {each.name for each in func._schema.arguments if each.is_out}
        options = {key: value for key, value in kwargs.items() if key not in written and value is not None}
        with np.errstate(all="ignore"):
            found = PRIMITIVES[name](*tree_map_only(Tensor, _array, args), **options)
            arrays = [np.array(x, order="C") for x in (found if isinstance(found, tuple) else [found])]
            if name not in _WRITES_ONLY:
                arrays[0] = self._rounded(arrays[0])
        results = [torch.from_numpy(x).to(device or "cpu") for x in arrays]
        if targets := outs or (args[:1] if func._schema.is_mutable else ()):
            for target, result in zip(targets, results, strict=True):
                (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
            return targets[0] if len(targets) == 1 else tuple(targets)
        floats = [x.dtype for x in tensors if x.is_floating_point()]
        if dtype := options.get("dtype"):
            results[0] = results[0].to(dtype)
        elif floats and results[0].is_floating_point() and name not in OWN_DTYPE:
            results[0] = results[0].to(max(floats, key=lambda each: each.itemsize))
        return results[0] if len(results) == 1 else tuple(results)


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)
