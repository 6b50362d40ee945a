"""Puts our graph pass and our decompositions into the compiler. They stay, and do nothing with no guard on.

A guard does not import the compiler. It wraps the start of a compilation, and the rest is installed then.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from repro.compiled import handover, modes, replays
from repro.intercept.state import cannot_cover, state
from repro.internals import compiler, patches
from repro.internals.threads import interrupt_safe
from repro.runtime.operation import operations


def update() -> None:
    """Call it after a guard or an audit has come, without the state's lock: Dynamo's lock comes first."""
    if _watch_compilations():
        _drop_earlier_graphs()
    if compiler.is_inductor_loaded():
        _extend_inductor()


@functools.cache
def _watch_compilations() -> bool:
    """Returns whether Dynamo has compiled anything before."""
    with compiler.compile_lock():  # another thread may be compiling without our wrapper
        has_earlier_graphs = compiler.has_compiled()
        patches.NEW_COMPILATION.wrap(_new_compilation)
    patches.CALL_INDUCTOR.wrap(handover.backend)
    for patch, around in replays.WRAPPERS.items():
        patch.wrap(around)
    for operation in operations:
        for name, mended in operation.compiled.decompositions.items():
            patches.DECOMPOSITIONS[name].wrap(functools.partial(_mended_if_guarded, mended))
    return has_earlier_graphs


@functools.cache
def _drop_earlier_graphs() -> None:
    """Dynamo would go on using them, unguarded and unchecked. Later graphs know their mode."""
    torch.compiler.reset()


@interrupt_safe
def _new_compilation(init: Callable[..., None], context: Any, *args: Any, **kwargs: Any) -> None:
    init(context, *args, **kwargs)
    modes.begin(context)
    if context.repro_mode or state.watched:
        compiler.load_inductor()
        _extend_inductor()


@functools.cache
def _extend_inductor() -> None:
    from repro.compiled import checks, graph_pass, templates  # they import Inductor
    from repro.internals import inductor

    patches.SAVE_COMPILED.wrap(modes.save_if_it_fits)
    patches.RUN_PASSES.wrap(functools.partial(inductor.run_passes, checks.header))
    patches.LOWER_NODE.wrap(functools.partial(inductor.lower_node, checks.header))
    patches.BEGIN_KERNELS.wrap(inductor.begin_kernels)
    patches.AFTER_KERNEL.wrap(inductor.after_kernel)
    patches.NEW_COMPILED.wrap(checks.keep_pieces)
    patches.RENDER_TEMPLATE.wrap(templates.render)
    patches.RUN_COMPILED.wrap(checks.run)
    if not compiler.add_graph_pass(graph_pass.run, graph_pass.cache_key):
        cannot_cover(f"on torch {torch.__version__}, the kernels that Inductor generates are not covered")


def _mended_if_guarded(
    mended: Callable[..., Any], theirs: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    return mended(theirs, *args, **kwargs) if modes.is_guarded() else theirs(*args, **kwargs)
