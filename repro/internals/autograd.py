"""The nodes of autograd's graphs, and the backward pass that this thread is running."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey

from repro.internals.threads import bypass

MODULE_FILE = torch.nn.Module._call_impl.__code__.co_filename  # where torch calls a module's ``forward``
MODULE_CALL = torch.nn.Module._call_impl.__code__
OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__  # around every ``step``


def current_node() -> Any:
    """The node that this thread is running, or None."""
    return torch._C._current_autograd_node()


def current_pass() -> int:
    """A number for the backward pass that this thread is running. It is -1 outside of one."""
    return torch._C._current_graph_task_id()


def number_of(node: Any) -> int:
    """Each thread numbers its nodes in the order in which it makes them."""
    return int(node._sequence_nr())


def next_number() -> int:
    return torch.autograd._get_sequence_nr()


def is_view(x: Any) -> bool:
    return isinstance(x, Tensor) and x._is_view()


def is_built(module: object) -> bool:
    """Whether it is a module, and far enough in its constructor to list its children."""
    return isinstance(module, torch.nn.Module) and hasattr(module, "_modules")


def has_optimizer() -> bool:
    """Whether this process has built one."""
    kinds: list[Any] = [torch.optim.Optimizer]
    for kind in kinds:
        kinds += kind.__subclasses__()
    return any(getattr(kind.step, "hooked", False) for kind in kinds)


def node_of_leaf(leaf: Tensor) -> Any:
    """The node that accumulates its gradient. This also works below autograd, inside a hook."""
    autograd = torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False)
    with bypass(), autograd, torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(leaf).node


def below_autograd() -> Any:
    """A context in which autograd records nothing and takes no operator apart."""
    return torch._C._AutoDispatchBelowAutograd()


def is_in_function_forward() -> bool:
    """An ``autograd.Function`` turns off both kinds of gradient there, and ``no_grad`` only one."""
    gradients = torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled()
    return not gradients and not torch.is_inference_mode_enabled()


def is_function_node(value: object) -> bool:
    """Whether it is the ``ctx`` of an ``autograd.Function`` that is part of a graph."""
    return isinstance(value, torch._C._FunctionBase) and bool(value.next_functions)  # type: ignore[attr-defined]


def forward_arguments() -> Iterator[Any]:
    """The arguments of the functions on this stack that may be an ``autograd.Function``'s forward pass."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        code, first = frame.f_code, frame.f_code.co_varnames[:1]
        if code.co_argcount and (first == ("ctx",) or (code.co_name == "forward" and first != ("self",))):
            variables = frame.f_locals
            arguments = [variables.get(name) for name in code.co_varnames[: code.co_argcount]]
            # Before Python 3.13 it is a copy, which would keep tensors alive. A debugger writes it back.
            if sys.version_info < (3, 13) and frame.f_trace is None:
                variables.clear()
            yield from arguments
