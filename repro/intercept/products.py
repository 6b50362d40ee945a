"""The hooks for every form of matmul. Each takes torch's own kernel, then the operator's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from repro import vendor
from repro.intercept.routing import is_settled, route
from repro.intercept.watching import cannot_cover
from repro.ops import products
from repro.ops.requests import try_request
from repro.records import Op

Original = Callable[..., Any]

# The ranks of the two factors. torch refuses any others, in its own words.
_PLAIN = {"mm": (2, 2), "bmm": (3, 3), "dot": (1, 1), "vdot": (1, 1)}
_ADDING = {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1), "addbmm": (3, 3), "_addmm_activation": (2, 2)}


def _deliver(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _is_valid(ranks: tuple[int, int], a: Tensor, b: Tensor, out: Tensor | None) -> bool:
    fits = out is None or (out.dtype, out.device) == (a.dtype, a.device)
    return fits and (a.dim(), b.dim()) == ranks and a.shape[:-2] == b.shape[:-2]


def plain(name: str, original: Original, a: Tensor, b: Tensor, **options: Any) -> Tensor:
    asked, out = try_request(Op.MATMUL, (a, b, None)), options.get("out")
    if asked is None or is_settled(asked) or not _is_valid(_PLAIN[name], a, b, out):
        return original(a, b, **options)
    left = a.conj() if name == "vdot" else a

    def compute(backend: str) -> Tensor:
        if backend == "torch":
            return original(a, b, **options)
        return products.product(left, b, None, backend, out.resize_(asked.shape) if out is not None else None)

    return route(asked, (left, b), compute)


def adding(
    name: str, in_place: bool, original: Original, c: Tensor, a: Tensor, b: Tensor, **options: Any
) -> Tensor:
    """beta * c + alpha * (a @ b)."""
    alpha, beta, out = options.get("alpha", 1), options.get("beta", 1), c if in_place else options.get("out")
    is_bias = alpha == beta == 1 and name not in ("addbmm", "_addmm_activation")
    asked = try_request(Op.MATMUL, (a, b, c if is_bias else None))
    if asked is None or is_settled(asked) or not _is_valid(_ADDING[name], a, b, out):
        return original(c, a, b, **options)
    if is_bias and (out is None or out.data_ptr() != c.data_ptr()):

        def compute(backend: str) -> Tensor:
            if backend == "torch":
                return original(c, a, b, **options)
            return products.product(a, b, c, backend, out.resize_(asked.shape) if out is not None else None)

        return route(asked, (a, b, c), compute)

    # Here the product is routed by itself. If it stays with torch, that was only for its check.
    backends = []

    def multiply(backend: str) -> Tensor:
        backends.append(backend)
        return products.product(a, b, c if is_bias else None, backend)

    result = route(asked, (a, b, c if is_bias else None), multiply)
    if backends == ["torch"]:
        return original(c, a, b, **options)
    if not is_bias:
        result = (result.sum(0) if name == "addbmm" else result).mul_(alpha)
        result = result if beta == 0 else result.add_(c, alpha=beta)
    if name == "_addmm_activation":
        approximate = "tanh" if result.is_cuda else "none"
        result = (
            torch.nn.functional.gelu(result, approximate=approximate)
            if options.get("use_gelu")
            else result.relu_()
        )
    return _deliver(result, out)


def uncovered(name: str, first: int, original: Original, *args: Any, **options: Any) -> Any:
    """A product whose result has another dtype than its factors, which no kernel of ours computes."""
    a, b = args[first : first + 2]
    asked = try_request(Op.MATMUL, (a, b, None))
    if asked and asked.safe.rule:
        cannot_cover(f"aten.{name} is not rerouted, although {asked.safe.reason}")
    with vendor.bypass():
        return original(*args, **options)


HOOKS: dict[str, Callable[..., Any]] = {
    **{f"{name}{form}": functools.partial(plain, name) for name in _PLAIN for form in ("", ".out")},
    **{
        f"{name}{form}": functools.partial(adding, name, form == "_")
        for name in _ADDING
        for form in ("", ".out", "_")
    },
    **{
        name: functools.partial(uncovered, name, 0)
        for name in ("mm.dtype", "bmm.dtype", "_int_mm", "_scaled_mm")
    },
    **{name: functools.partial(uncovered, name, 1) for name in ("addmm.dtype", "baddbmm.dtype")},
}
