"""Lets a job's ranks talk with no GPU: over gloo, and only where they have values to send."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

from repro.internals import settings
from repro.internals.patches import Patch
from repro.records import signature


def install() -> None:
    if torch.distributed.is_available():
        for module in (
            "torch.distributed",
            "torch.distributed.distributed_c10d",
            "torch.distributed.device_mesh",
        ):
            for name in ("init_process_group", "new_group"):
                Patch(module, name).wrap(_over_gloo)


def _over_gloo(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    return original(
        **{name: x for name, x in given.items() if name not in ("device_id", "pg_options")}
        | {"backend": "gloo"}
    )


def finished(func: Any, args: Any) -> Any:
    """What a collective returns: its first argument, which has been filled, and the work to wait for."""
    work = settings.finished_work(signature.tensors_of(args[0]))
    return (args[0], work) if len(signature.of(func.name()).schema.returns) == 2 else work


def wait(result: Any) -> None:
    torch.distributed.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
