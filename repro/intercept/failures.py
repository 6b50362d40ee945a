"""What becomes of a call whose planning has raised an error: it is invalid, or our code has failed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from repro.intercept import backward, layers
from repro.intercept.state import announce, cannot_cover, state
from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.internals.threads import bypass
from repro.records import Args, Call, Flags, TensorSpec, signature
from repro.records.summary import Unchecked
from repro.runtime.operation import operation_for
from repro.runtime.planner import describe, forbidding, stack_of
from repro.runtime.settings import overrides
from repro.system.loaded import Stack


def run_unplanned(overload: str, call: Call, original: Callable[[], Any], error: Exception) -> Any:
    """torch refuses an invalid call in its own words. A valid one goes to torch unless it is at risk."""
    with bypass():
        devices = [x.device for x in _tensors(call.args)]
        stack = stack_of(next((each for each in devices if each.type != "cpu"), torch.device("cpu")))
        blanks = _on_meta(call)
        at_risk = bool(backward.guards_here()) and is_at_risk(call, blanks, stack)
        if at_risk and blanks is not None and _passes_our_checks(call):
            raise refusal(overload, error) from error
    result = original()
    if at_risk:  # it was valid after all
        raise refusal(overload, error) from error
    for ledger in state.ledgers:
        name, large = signature.name_of(overload), _is_large((call.args, result))
        ledger.unchecked[overload, large] = Unchecked(layers.current(), name, _cause(error), large)
        announce()
    warn(overload, error)
    return result


def refusal(overload: str, error: Exception) -> RuntimeError:
    name = signature.name_of(overload)
    return RuntimeError(f"repro: torch may compute this call of {name} wrongly, and {_cause(error)}")


def warn(overload: str, error: Exception) -> None:
    cannot_cover(f"a call of {signature.name_of(overload)} goes to torch: {_cause(error)}")


def _cause(error: Exception) -> str:
    return f"its planning failed with {type(error).__name__}: {error}".partition("\n")[0]


def is_at_risk(call: Call, results: Any, stack: Stack) -> bool:
    """By the rules, or by its size where the rules themselves fail."""
    if not stack.has_gpu or not operation_for(call.op).rules:
        return False
    try:
        about = stack, Flags.current(), overrides().limit
        return any(forbidding(describe(part), *about) for part in _parts(call))
    except Exception:
        return _is_large((call.args, results), in_bytes=True)


def _parts(call: Call) -> list[Call]:
    parts = operation_for(call.op).parts(call)
    return list(filter(None, parts.calls)) if parts else []


def _passes_our_checks(call: Call) -> bool:
    """torch's meta kernels let some invalid calls through, such as a convolution of mixed dtypes."""
    rank = max((x.dim() for x in _tensors(call.args)), default=0)
    if type(dim := call.args.get("dim")) is int and not -rank <= dim < rank:
        return False
    with contextlib.suppress(Exception):
        for part in _parts(call):
            try:
                operation_for(part.op).validate(part)
            except (TypeError, ValueError):
                return False
    return True


def _on_meta(call: Call) -> list[Any] | None:
    """The results, with no values. None if the meta kernel refuses the call, or there is none."""

    def blank(x: Tensor) -> Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    try:
        return tree_leaves(signature.of(call.op)(Args(tree_map_only(Tensor, blank, dict(call.args)))))
    except Exception:
        return None


def _tensors(values: Any) -> list[Tensor]:
    leaves = tree_leaves(tree_map_only(Args, dict, values))
    return [x for x in leaves if isinstance(x, Tensor) and x.layout == torch.strided and not x.is_nested]


def _is_large(values: Any, in_bytes: bool = False) -> bool:
    def extent(x: Tensor) -> int:
        span = TensorSpec(tuple(x.shape), x.stride(), "").span
        return max(span, x.numel()) * (x.itemsize if in_bytes else 1)

    return any(x.numel() and extent(x) >= overrides().limit - 1 for x in _tensors(values))
