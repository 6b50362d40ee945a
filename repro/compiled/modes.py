"""What a graph is compiled for: no watcher, an audit alone, the plain guard or a fast one.

The compiler's caches store a graph's backward pass under the key of its forward pass, but compile it only
when it first runs, perhaps after the guard has gone. So each compilation keeps the mode that it began in.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Literal

from repro.intercept.state import state
from repro.internals import compiler
from repro.records import Flags
from repro.runtime.settings import overrides

Mode = Literal["audited", "plain", "fast"] | None  # None is torch's own way

_this_thread = threading.local()


def mode_of_watchers() -> Mode:
    return "fast" if state.fast else "plain" if state.guards else "audited" if state.audits else None


def settings() -> object:
    """What steers the graph pass, beside the mode."""
    return overrides().limit, overrides().stack, Flags.current()


def begin(context: Any) -> None:
    """A compilation has begun. A backward pass that is compiled later gets the same context."""
    context.repro_mode = own = mode_of_watchers()
    reason = "repro: the frame was compiled under another kind of guard or audit, or under none"
    compiler.reuse_only_if(context, functools.partial(_suits_the_watchers, own), reason)


def _suits_the_watchers(own: Mode) -> bool:
    return not state.watched or own == mode_of_watchers()


def mode() -> Mode:
    """For the graph that this thread is compiling."""
    if (context := compiler.current_context()) is None:
        return mode_of_watchers()
    backward = "".join(context.aot_graph_name or ()).endswith("backward")
    if not hasattr(context, "repro_key"):  # the mode and the settings in the key of the forward pass
        context.repro_key = None if backward else getattr(context, "repro_mode", None), settings()
    own, own_settings = context.repro_key
    now: Mode = own or (mode_of_watchers() if backward else None)
    _this_thread.fits_key = now == own and (now is None or own_settings == settings())
    return now


def is_guarded() -> bool:
    return mode() in ("plain", "fast")


def save_if_it_fits(save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """A backward pass that was compiled in another mode must not be found under its forward pass's key."""
    if vars(_this_thread).pop("fits_key", True):
        save(*args, **kwargs)
