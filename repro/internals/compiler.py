"""Dynamo, AOTAutograd and Inductor. Importing them takes seconds, so each function imports what it needs."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._C._dynamo import eval_frame
from torch.utils._python_dispatch import _disable_current_modes

from repro.internals import threads


def never_compile(function: Callable[..., Any]) -> None:
    """Around a graph break, Dynamo would else try to compile this function and all that it calls."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def uncompiled(op: Callable[..., Any]) -> Callable[..., Any]:
    """The layer that ``torch.compile`` has wrapped, or else ``op`` itself."""
    return getattr(op, "_orig_mod", op)


def compile_lock() -> Any:
    """The lock that Dynamo holds while it compiles a frame, or an empty context if Dynamo is not loaded."""
    if "torch._dynamo.convert_frame" not in sys.modules:
        return contextlib.nullcontext()
    from torch._dynamo.convert_frame import compile_lock

    threads.locks.add(compile_lock)
    return compile_lock


def has_compiled() -> bool:
    if "torch._dynamo.utils" not in sys.modules:
        return False
    from torch._dynamo.utils import counters

    return bool(counters.get("stats", {}).get("unique_graphs"))  # type: ignore[call-overload]


def current_context() -> Any:
    """torch's ``TracingContext`` of the frame that this thread is compiling, or None."""
    return torch._guards.TracingContext.try_get()


def context_slot() -> tuple[Any, str]:
    """The thread-local object that holds ``current_context()``, and its name there."""
    return torch._guards._TLS, "tracing_context"


def reuse_only_if(context: Any, test: Callable[[], bool], reason: str) -> None:
    """Add a Dynamo guard to the frame of this context: whenever ``test`` fails, it is compiled anew."""
    if "torch._dynamo.source" in sys.modules:
        from torch._dynamo.source import GlobalStateSource

        build = functools.partial(_build_dynamo_guard, test=test, reason=reason)
        context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(build))


def _build_dynamo_guard(builder: Any, _: Any, test: Callable[[], bool], reason: str) -> None:
    from torch._dynamo.guards import GuardBuilder

    def holds() -> bool:
        return test() or compile_lock()._is_owned()  # Dynamo asserts that a new frame's guards all hold

    GuardBuilder.add_python_lambda_leaf_guard_to_root(builder, ["holds()"], [reason], {"holds": holds})


def load_dynamo() -> None:
    import torch._dynamo  # noqa: F401


def load_inductor() -> None:
    with _disable_current_modes():
        import torch._inductor.compile_fx  # noqa: F401


def is_inductor_loaded() -> bool:
    return hasattr(sys.modules.get("torch._inductor.compile_fx"), "compile_fx")


def add_graph_pass(run: Callable[[torch.fx.Graph], None], cache_key: Callable[[], str | None]) -> bool:
    """Have Inductor run a pass on every graph, after autograd. Returns False if this torch cannot.

    It is registered as the device's own pass. That is no setting, so a user's options cannot displace it.
    While ``cache_key`` gives None, the keys of Inductor's caches are as they are without the pass.
    """
    from torch._inductor.codegen import common
    from torch._inductor.custom_graph_pass import CustomGraphModulePass

    class Pass(CustomGraphModulePass):
        added_by_repro = True

        def __init__(self, earlier: CustomGraphModulePass | None) -> None:
            self.earlier = earlier

        def __call__(self, module: torch.fx.GraphModule) -> None:
            if self.earlier:
                self.earlier(module)
            run(module.graph)

        def uuid(self) -> Any:
            ours, theirs = cache_key(), self.earlier.uuid() if self.earlier else None
            return theirs if ours is None else repr((ours, theirs))

    if not hasattr(common, "custom_backend_passes"):
        return False
    common.init_backend_registration()
    for device in ("cpu", "cuda"):
        if not hasattr(earlier := common.custom_backend_passes.get(device), "added_by_repro"):
            common.custom_backend_passes[device] = Pass(earlier)
    return True


def hash_of_files(paths: Iterable[object]) -> str:
    from torch._inductor.custom_graph_pass import get_hash_for_files

    return get_hash_for_files(tuple(sorted(map(str, paths)))).hex()


def skips_the_dispatcher(for_products: bool) -> bool:
    """Whether Inductor's settings make it call torch's kernels directly, or write its own for products."""
    from torch._inductor import config

    tunes = config.max_autotune or config.max_autotune_gemm or config.coordinate_descent_tuning
    return bool(config.cpp_wrapper or (tunes and for_products))


def is_fused_pattern(target: Any) -> bool:
    """Whether a node's target is a lowering that one of Inductor's pattern passes has put there."""
    return bool(getattr(target, "_inductor_lowering_function", False))


def fake_mode_of(values: Any) -> Any:
    return torch._guards.detect_fake_mode(values)


def example_of(size: int | torch.SymInt) -> int:
    """A size in the call that is being compiled. It adds no guard, and gives 0 if it depends on values."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def is_erased(node: torch.fx.Node) -> bool:
    return node._erased


def needs_compiler(graph: torch.fx.Graph) -> bool:
    """Whether Dynamo's graph asks for what eager mode lacks: a memory budget, or operators with subgraphs."""
    from torch._functorch import config as partitioner

    has_subgraphs = any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in graph.nodes)
    return has_subgraphs or bool(partitioner.activation_memory_budget < 1)
