"""torch's operators, their schemas and kernels, dispatch modes, and nested arguments."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "OpOverload",
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "tree_unflatten",
]

is_defined = torch._C._dispatch_has_kernel
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]
is_zero_tensor = Tensor._is_zerotensor
negated_view = torch._neg_view
# The address of a tensor's storage. ``data_ptr()`` would make a copy-on-write tensor copy itself.
storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined,unused-ignore]
is_any_autocast_on = torch._C._is_any_autocast_enabled
is_under_torch_func = torch._C._are_functorch_transforms_active
without_modes = _python_dispatch._disable_current_modes


class ThreadMode(TorchDispatchMode):
    """A dispatch mode for one thread. torch's own way to enter one also sets variables of the process."""

    def __enter__(self) -> Any:
        _python_dispatch._push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _python_dispatch._pop_mode()


def current_mode() -> Any:
    return _python_dispatch._get_current_dispatch_mode() if torch._C._len_torch_dispatch_stack() else None


def is_traced() -> bool:
    """Whether a dispatch mode, ``torch.jit.trace`` or ``torch.func`` must see this thread's operators."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or is_under_torch_func())


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def schema_of(operator: OpOverload | str) -> Any:
    """Of an operator, or of its name, such as "aten::mm.out"."""
    return (
        torch._C._get_schema(*operator.partition(".")[::2]) if isinstance(operator, str) else operator._schema
    )


def has_effects(operator: OpOverload) -> bool:
    """Whether its library has told torch that it does more than its schema says."""
    return operator in torch.fx.node._side_effectful_functions


def modules_defining(operator: OpOverload) -> list[str]:
    """What a script must import to have another library's operator, as far as that is known."""
    from torch._library.custom_ops import OPDEFS

    definition: Any = OPDEFS.get(operator.name())
    name = definition._init_fn.__module__ if definition else operator.namespace
    is_importable = name != "__main__" and all(map(str.isidentifier, name.split(".")))
    return [name] if is_importable and name in sys.modules else []


def has_kernel(overload: str, *keys: str) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(overload, key) for key in keys)


def kernel_of(operator: OpOverload, key: str) -> Callable[..., Any]:
    """The operator's kernel for one dispatch key, such as "CompositeExplicitAutograd"."""
    return functools.partial(operator._op_dk, getattr(torch._C.DispatchKey, key))


def kernel_for_device(operator: OpOverload, on_gpu: bool) -> Callable[..., Any]:
    """The kernel that a call ends in, whatever its key. Dispatch modes stay on inside it."""
    key = torch._C.DispatchKey.CUDA if on_gpu else torch._C.DispatchKey.CPU
    return functools.partial(operator.redispatch, torch._C.DispatchKeySet(key))


def decomposition_of(operator: OpOverload) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(operator)


def convolution_format(input: Tensor, weight: Tensor, arguments: Sequence[Any]) -> torch.memory_format:
    """The layout that torch's choice of kernel gives. ``arguments`` follow the bias in its schema."""
    kernel = torch._C._select_conv_backend(input, weight, None, *arguments)  # type: ignore[attr-defined]
    return torch._C._conv_determine_backend_memory_format(input, weight, kernel)
