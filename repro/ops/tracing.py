"""From a Python function and its arguments to the tasks that it would run, without running them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.ops.conv import functions as convolutions
from repro.ops.conv.operation import Convolution
from repro.ops.matmul import functions as products
from repro.ops.permute import as_task as copy_task
from repro.oracle.boxes import Sizes
from repro.oracle.interpreter import ThreadMode
from repro.records import TensorSpec
from repro.runtime import native, signature
from repro.runtime.operation import Task, by_overload

_OWN: dict[str, Callable[..., Task]] = {
    **dict.fromkeys(Convolution.signatures, convolutions.as_task),
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "linear"), products.as_task),
    **dict.fromkeys(("permute", "transpose"), copy_task),
}


def own_task(op: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Task | None:
    """The task of one of our public functions, or of torch's of the same name."""
    name = getattr(op, "__name__", "")
    return _OWN[name](name, *args, **kwargs) if name in _OWN else None


class _Recorder(ThreadMode):
    """Views are real. Every other operator is noted, and gives meta tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.tasks: list[Task] = []
        self.last: list[Any] = []  # the results of the last one

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        own, kwargs = signature.of(func.name()), kwargs or {}
        if signature.has_kernel(func.name(), "CompositeImplicitAutograd"):
            with self:
                return func.decompose(*args, **kwargs)
        if not signature.computes(func.name()):
            return func(*args, **kwargs)
        bound, operation = own.bind(args, kwargs), by_overload.get(func.name())
        described = operation.describe(func.name(), bound) if operation else None
        if described and not described.finish:
            self.tasks += filter(None, described.tasks)
        else:
            self.tasks.append(Task(signature.name_of(func.name()), bound))
        args, kwargs = tree_map_only(Tensor, lambda x: native.meta_tensor(TensorSpec.of(x)), (args, kwargs))
        result = func(*args, **(kwargs | {"device": "meta"} if "device" in own.names else kwargs))
        self.last = tree_leaves(result)
        return result


def traced(
    op: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> tuple[list[Task], list[tuple[int, Sizes]]]:
    """The tasks, and for each result of the last one that the function returns as it is, its place and shape.

    A tensor that an earlier task computes is a meta tensor in the later ones. Tracing ends at an operator
    whose results' shapes depend on values.
    """
    returned = []
    with contextlib.suppress(NotImplementedError), torch.no_grad(), _Recorder() as recorder:
        returned = tree_leaves(op(*args, **kwargs))
    return recorder.tasks, [
        (i, tuple(x.shape)) for x in returned for i, y in enumerate(recorder.last) if x is y
    ]
