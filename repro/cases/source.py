"""A described call as Python source."""

from __future__ import annotations

from typing import Any

from repro.cases.target import Target
from repro.records import Args, Call, TensorSpec


class _Source(str):
    """Code that stands in an argument's place."""

    def __repr__(self) -> str:
        return str(self)

    def t(self) -> _Source:
        return _Source(f"{self}.t()")


def expression(call: Call, target: Target) -> tuple[str, str]:
    """The module to import, and the call. A tensor is a variable that has its argument's name."""
    import torch

    from repro.cases.functions import spelled
    from repro.records import signature
    from repro.runtime.operation import operation_for

    def source(name: str, value: Any) -> Any:
        if any(isinstance(x, TensorSpec) for x in (value if isinstance(value, tuple) else [value])):
            return _Source(name)
        constant = getattr(torch, value, None) if isinstance(value, str) and not call.is_function else None
        if isinstance(constant, torch.dtype | torch.memory_format | torch.layout):
            return _Source(constant)
        return _Source(f"float('{value}')") if isinstance(value, float) and value - value else value

    function, ours = operation_for(call.op).function, target.backend in ("split", "native", "auto")
    module, name = target.function.split(":") if target.function else function.named(call)
    if ours and not function.script:
        return "repro.cases.functions", "repro.cases.functions.computation(SETUP.call, TARGET)(args)"
    args = Args({key: source(key, x) for key, x in signature.completed(call).args.items()})
    positional, keywords = spelled(Call(call.op, args), target.like if target.function else "")
    module, keywords = ("repro", keywords | {"backend": target.backend}) if ours else (module, keywords)
    arguments = ", ".join([*map(repr, positional), *(f"{key}={value!r}" for key, value in keywords.items())])
    return module, f"{module}.{name}({arguments})"
