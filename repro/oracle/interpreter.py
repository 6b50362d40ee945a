"""Runs torch code on float64 tensors without the kernel that is being judged.

That operator runs as its twin, in numpy, as torch's decomposition of it, or by its kernel for the CPU,
whichever comes first. With ``Rounding``, each step is a little off, which shows how far a fair kernel's
rounding can move the result.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from repro.internals import dispatcher
from repro.internals.dispatcher import ThreadMode, schema_of, tree_map_only
from repro.oracle.primitives import OWN_DTYPE, PRIMITIVES
from repro.oracle.twins import TWINS
from repro.records.calls import family
from repro.records.signature import tensors_of

_COMPLEX = ("_fft", "copy", "add", "sub", "mul", "div", "neg", "abs", "sum", "cat")  # as in numpy
_LEAST_NOISE = 0.25  # of the largest, so that every value moves by more than one rounding
_FLOAT32 = torch.finfo(torch.float32)
_SATURATING = ("erf", "erfc")  # float64 rounds their tails to a whole number, but not their derivatives
_TAIL_NOISE = 1e-12  # covers what that rounding hides, so a kernel may keep it or drop it

# For positions and weights, which are not the kernel's arithmetic.
without_rounding = dispatcher.without_modes


@dataclass(frozen=True)
class Rounding:
    """One way in which a fair kernel could differ from float64."""

    inputs: float = 0.0  # the largest random relative error of a value that is loaded
    steps: float = 0.0  # and of the result of each step
    seed: int = 0
    float32_range: bool = False  # each step gives 0 where float32 underflows, and NaN where it overflows


class Interpreter(ThreadMode):
    def __init__(
        self, judged: Collection[str] = (), rounding: Rounding = Rounding(), in_numpy: bool = False
    ) -> None:
        super().__init__()
        self.judged, self._rounding = judged, rounding
        self.in_numpy = in_numpy  # on a CPU, every primitive operator runs in numpy, judged or not
        self._rng = np.random.default_rng(rounding.seed)
        self._expanding: list[Any] = []
        self.used_judged_kernel = False  # there was no other way

    def plain(self) -> Interpreter:
        """The same, with no rounding."""
        return Interpreter(self.judged, in_numpy=self.in_numpy)

    def loaded(self, values: Tensor) -> Tensor:
        if not self._rounding.inputs:
            return values
        with without_rounding(), self.plain():
            return self._perturbed(values, self._rounding.inputs)

    def _perturbed(self, values: Tensor, noise: float) -> Tensor:
        if not (values.is_floating_point() or values.is_complex()):
            return values
        generator = torch.Generator(values.device).manual_seed(int(self._rng.integers(2**31)))
        factors = torch.empty(values.shape, dtype=torch.float64, device=values.device)
        factors.uniform_(_LEAST_NOISE - 1, 1 - _LEAST_NOISE, generator=generator)
        return (values * (1 + noise * (factors + _LEAST_NOISE * factors.sign()))).to(values.dtype)

    def _rounded(self, name: str, x: Tensor) -> Tensor:
        if x.dtype is not torch.float64 or x.is_meta:  # a definition gets its shapes from the meta kernel
            return x
        if self._rounding.float32_range:
            overflows = x.isfinite() & (x.abs() > _FLOAT32.max)
            return torch.where(x.abs() < _FLOAT32.tiny, 0, torch.where(overflows, np.nan, x))
        # Any other whole number may be a position, which noise would move to its neighbour.
        whole = self._perturbed(x, _TAIL_NOISE) if name in _SATURATING else x
        noisy = self._perturbed(x, self._rounding.steps)
        return torch.where((x == x.round()) & (x.abs() < 2**24), whole, noisy)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, family(func.name())
        if func.is_view or name.startswith(("empty", "_local_scalar")):
            return func(*args, **kwargs)
        if steps := _made_of_others(func):
            with self:
                return steps(*args, **kwargs)
        result = self._run(func, name, args, kwargs)
        if not (self._rounding.steps or self._rounding.float32_range) or not _is_arithmetic(func):
            return result
        with self.plain():
            return tree_map_only(Tensor, functools.partial(self._rounded, name), result)

    def _run(self, func: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in self.judged and not self.in_numpy:
            return func(*args, **kwargs)
        tensors = tensors_of((args, kwargs))
        device = next((x.device for x in tensors if not x.is_cpu), None)
        prefers_numpy = self.in_numpy and not device and name in PRIMITIVES
        if name in self.judged and name in TWINS and not prefers_numpy:
            with contextlib.suppress(TypeError, RuntimeError):  # a form that the twin lacks
                return _deliver(func, args, kwargs, [TWINS[name](*args, **_options(func, kwargs))])
        if name in PRIMITIVES and tensors and (name in self.judged or not device):
            with contextlib.suppress(TypeError, ValueError, IndexError):  # a form that numpy lacks
                found = _by_numpy(name, args, _options(func, kwargs))
                return _deliver(func, args, kwargs, [x.to(device or "cpu") for x in found])
        if name not in self.judged:
            return func(*args, **kwargs)
        if func not in self._expanding and (steps := _decomposition(func, name)):
            self._expanding.append(func)
            try:
                with self:
                    return steps(*args, **kwargs)
            finally:
                self._expanding.pop()
        self.used_judged_kernel |= device is None
        return _on_cpu(func, args, kwargs, device) if device else func(*args, **kwargs)


@functools.cache
def _made_of_others(func: Any) -> Any:
    if func.namespace == "prims":
        return getattr(func, "impl_aten", None)
    composite = dispatcher.has_kernel(func.name(), "CompositeImplicitAutograd")
    return func.decompose if composite else None


@functools.cache
def _is_arithmetic(func: Any) -> bool:
    name = family(func.name())
    rounds = torch.Tag.pointwise in func.tags or name in ("sum", "mean", "mm", "bmm", "cumsum")
    return rounds and not schema_of(func).is_mutable and name not in ("clone", "where", "masked_fill")


def _decomposition(func: Any, name: str) -> Any:
    if name.startswith("_foreach_"):  # this kernel calls the plain operator for each item
        return dispatcher.kernel_of(func, "CompositeExplicitAutograd")
    return dispatcher.decomposition_of(func)


def _options(func: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    outs = {each.name for each in schema_of(func).arguments if each.is_out}
    return {key: value for key, value in kwargs.items() if key not in outs and value is not None}


def _deliver(func: Any, args: Any, kwargs: dict[str, Any], results: list[Tensor]) -> Any:
    """Return as the operator does."""
    outs = [kwargs[each.name] for each in schema_of(func).arguments if each.is_out]
    if targets := outs or (args[:1] if schema_of(func).is_mutable else ()):
        for target, result in zip(targets, results, strict=True):
            (target if target.shape == result.shape else target.resize_(result.shape)).copy_(result)
        results = list(targets)
    return results[0] if len(results) == 1 else tuple(results)


def _by_numpy(name: str, args: Any, options: dict[str, Any]) -> list[Tensor]:
    tensors = tensors_of(args)
    if any(x.is_complex() for x in tensors) and not name.startswith(_COMPLEX):
        raise TypeError
    if any(_wraps(number, x.dtype) for number in args if type(number) is int for x in tensors):
        raise TypeError
    with np.errstate(all="ignore"):
        found = PRIMITIVES[name](*tree_map_only(Tensor, _array, args), **options)
        if getattr(found, "dtype", None) in (np.float16, np.float32):  # as numpy answers narrow integers
            found = PRIMITIVES[name](*tree_map_only(Tensor, lambda x: _array(x.double()), args), **options)
    arrays = found if isinstance(found, tuple) else [found]
    results = [torch.from_numpy(np.array(x, order="C")) for x in arrays]
    floats = [x.dtype for x in tensors if x.is_floating_point()]
    if dtype := options.get("dtype"):
        results[0] = results[0].to(dtype)
    elif floats and results[0].is_floating_point() and name not in OWN_DTYPE:
        results[0] = results[0].to(max(floats, key=lambda each: each.itemsize))
    return results


def _wraps(number: int, dtype: torch.dtype) -> bool:
    """torch takes -1 for 255 beside a uint8 tensor, and numpy does not."""
    narrow = dtype in (torch.uint8, torch.int8, torch.int16, torch.int32)
    return narrow and not torch.iinfo(dtype).min <= number <= torch.iinfo(dtype).max


def _array(tensor: Tensor) -> np.ndarray:
    return (tensor.double() if tensor.is_floating_point() else tensor).numpy(force=True)


def _on_cpu(func: Any, args: Any, kwargs: dict[str, Any], device: torch.device) -> Any:
    moved = tree_map_only(Tensor, Tensor.cpu, (args, kwargs))
    result = func(*moved[0], **moved[1])
    pairs = list(zip(tensors_of((args, kwargs)), tensors_of(moved), strict=True))
    for x, copy in pairs if schema_of(func).is_mutable else ():
        (x if x.shape == copy.shape else x.resize_(copy.shape)).copy_(copy)
    return tree_map_only(Tensor, lambda y: next((x for x, copy in pairs if copy is y), y).to(device), result)
