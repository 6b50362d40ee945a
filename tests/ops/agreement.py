"""Comparing one of our backends with torch on one call: values, dtypes, strides and refusals."""

import warnings

import torch
from torch.utils._pytree import tree_leaves

import repro
from repro import ops
from repro.oracle import CannotCheck, checking
from repro.records import Args, Call, signature
from repro.runtime.native import Declined
from repro.runtime.operation import by_overload
from repro.runtime.planner import describe, execute, forbidding
from tests.opinfo import copied

# Only the first result of these is defined.
_NOT_DEFINED = ("_embedding_bag", "attention", "cudnn_batch_norm", "_batch_norm_with_update")


def by_backend(overload, args, backend, limit):
    """What the guard would give, or None where it would leave the call to torch."""
    operation = by_overload[overload]
    try:
        described = operation.parts(Call(signature.name_of(overload), args))
        if not described or described.finish:
            return None
        with ops.override(limit=limit):
            parts = [
                task and execute(task, backend if task.op in operation.operators else "torch")
                for task in described.calls
            ]
    except Declined:
        return None
    except TypeError as error:
        if "the native" in str(error):  # has no such dtype
            return None
        raise
    return parts if len(parts) > 1 else parts[0]


def disagreement(overload, args, backend, limit):
    """In words. "" if they agree, and None if the backend does not take the call."""
    ours, theirs = Args(copied(dict(args))), Args(copied(dict(args)))
    refusal = None
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = signature.of(overload)(theirs)
            _wait(args, f"torch's {overload}")
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            refusal = error
        try:
            got = by_backend(overload, ours, backend, limit)
        except Exception as error:
            return "" if refusal else f"it raises {error!r}"
        _wait(args, f"{backend} {overload}")
        if got is None:
            return None
        if refusal:
            return f"torch refuses it: {refusal}"
        undefined = any(name in overload for name in _NOT_DEFINED) or (
            "nll" in overload and not args.reduction
        )
        count = 1 if undefined and "backward" not in overload else None
        pairs = list(zip(tree_leaves(got)[:count], tree_leaves(expected), strict=False))
        pairs += zip(tree_leaves(dict(ours)), tree_leaves(dict(theirs)), strict=True)
        wanted = args.get("output_mask") or ()
        pairs = [pair for at, pair in enumerate(pairs) if at >= len(wanted) or wanted[at]]
        problem = next(filter(None, (_form(*pair) for pair in pairs)), "")
        if backend == "split" and "convolution" in overload and args.input.is_cuda and not _is_finite(args):
            pairs = [_where_both_are_numbers(*pair) for pair in pairs]
        if "_norm" in overload and not _is_finite(args):  # the order of its sums decides between inf and NaN
            pairs = [tuple(map(_infinities_as_nan, pair)) for pair in pairs]
        return problem or _values(overload, args, got, pairs)


def _is_finite(args):
    return all(x.isfinite().all() for x in args.values() if torch.is_tensor(x))


def _infinities_as_nan(x):
    return x.masked_fill(x.isinf(), torch.nan) if torch.is_tensor(x) and x.is_floating_point() else x


def _where_both_are_numbers(x, y):
    """How far cuDNN spreads an infinity as NaN depends on its engine, and a slab may get another."""
    if not torch.is_tensor(x) or not x.is_floating_point():
        return x, y
    either = x.isnan() | y.isnan()
    return x.masked_fill(either, 0), y.masked_fill(either, 0)


def _wait(args, what):
    """So that a crash on a GPU names its call."""
    if any(torch.is_tensor(x) and x.is_cuda for x in args.values()):
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise AssertionError(f"{what} crashed on {describe(Call('call', args))}") from error


def _form(x, y):
    if not torch.is_tensor(x) or not torch.is_tensor(y):
        return (
            ""
            if torch.is_tensor(x) == torch.is_tensor(y)
            else f"{type(x).__name__} in place of {type(y).__name__}"
        )
    if (x.shape, x.dtype, x.device) != (y.shape, y.dtype, y.device):
        return f"{x.dtype} {tuple(x.shape)} in place of {y.dtype} {tuple(y.shape)}"
    same = not x.numel() or all(
        a == b for a, b, n in zip(x.stride(), y.stride(), x.shape, strict=True) if n > 1
    )
    return "" if same else f"strides {x.stride()} in place of {y.stride()}, for {tuple(x.shape)}"


def _values(overload, args, got, pairs):
    """Where ours are not near torch's, they may only be nearer to float64, which the oracle judges."""
    operation, exact = by_overload[overload], False
    [*tasks] = operation.parts(Call(signature.name_of(overload), args)).calls
    if "convolution" not in overload:
        if checking.is_random(tasks[0]):
            return ""
        exact = not checking.reference_for(tasks[0]).roundings_of(tasks[0])
    problem = next(filter(None, (_difference(x, y, exact) for x, y in pairs if torch.is_tensor(x))), "")
    dtypes = {x.dtype for x, _ in pairs if torch.is_tensor(x)}
    # torch also multiplies an infinity by weights that are 0, such as those of its padding.
    coarse = dtypes & {torch.float16, torch.bfloat16, torch.complex32} or problem.endswith("from nan")
    coarse = coarse or ("convolution" in overload and args.input.is_cuda)  # TF32
    coarse = coarse or ("input" in args and args.input.is_cuda and _torch_is_wrong(tasks[0]))
    if not problem or exact or not coarse:
        return problem
    try:
        results = got if len(tasks) > 1 else [got]
        right = all(
            checking.check(task, tree_leaves(result)).ok
            for task, result in zip(tasks, results, strict=True)
            if task
        )
    except CannotCheck:
        right = False
    return "" if right else problem


def _torch_is_wrong(task):
    return task is not None and forbidding(describe(task), repro.stack()) is not None


def _difference(x, y, exact):
    if not x.numel() or (x.itemsize == 1 and x.is_floating_point()):
        return ""
    if not (x.is_floating_point() or x.is_complex()):
        return "" if torch.equal(x, y) else f"{int((x != y).sum())} integers differ"
    wide = torch.complex128 if x.is_complex() else torch.float64
    close = 0 if exact else max(4 * torch.finfo(x.dtype).eps, 1e-9 if x.dtype is wide else 1e-4)
    x, y = x.to(wide), y.to(wide)
    size = float(y.abs().nan_to_num(0, 0, 0).max())
    near = torch.isclose(x, y, rtol=close, atol=close * max(size, 1), equal_nan=True)
    if exact and not x.is_complex():
        near &= (x.signbit() == y.signbit()) | x.isnan()
    at = int((~near).flatten().byte().argmax())
    return (
        "" if near.all() else f"{int((~near).sum())} values differ: {x.flatten()[at]} from {y.flatten()[at]}"
    )
