"""64-bit offsets for Inductor's Triton templates, such as ``flex_attention``'s, where a tensor is large.

A template makes its batch offsets 64 bits wide then. But the offsets of a block's rows come from
``tl.arange``, which stays 32 bits wide, and so does its product with a stride.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from repro.compiled import modes
from repro.internals import inductor
from repro.runtime.nodes import is_large


def render(original: Callable[..., Any], kernel: Any, template: Any, *args: Any, **kwargs: Any) -> Any:
    if not (modes.is_guarded() and any(map(is_large, inductor.current_graph().nodes))):
        return original(kernel, template, *args, **kwargs)
    wide = SimpleNamespace(render=lambda **names: widened(template.render(**names)))
    return original(kernel, wide, *args, **kwargs)


def widened(source: str) -> str:
    return re.sub(r"tl\.arange\([^()]*\)", r"\g<0>.to(tl.int64)", source)
