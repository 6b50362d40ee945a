"""A described call as Python source."""

from __future__ import annotations

from repro.cases.target import Target
from repro.records import Args, Call, Op


class _Name(str):
    """A variable of the script, which stands in a tensor's place."""

    def __repr__(self) -> str:
        return str(self)

    def t(self) -> _Name:
        return _Name(f"{self}.t()")


def expression(call: Call, target: Target) -> tuple[str, str]:
    """The module to import, and the call.

    Its tensors are x, w and bias for an ``Op``, and else in ``args``.
    """
    from repro.cases.functions import operation_of, spelled
    from repro.runtime.operation import Task

    operation, exact = operation_of(call.op), isinstance(call.op, Op)
    module, name = operation.function_of(call)
    like, ours = target.like if target.function else name, target.backend in ("split", "native", "auto")
    if target.function:
        module, _, name = target.function.partition(":")
    elif ours and not exact:
        return "repro.cases.functions", "repro.cases.functions.computation(SETUP.call, TARGET)(args)"
    if exact:
        args = call.args.but(input=_Name("x"), weight=_Name("w"), bias=_Name("bias"))
    else:
        plain = (bool, int, float, type(None))
        args = Args(
            {key: x if isinstance(x, plain) else _Name(f"args[{key!r}]") for key, x in call.args.items()}
        )
    positional, keywords = spelled(operation, Task(call.op, args), like)
    keywords |= {"backend": target.backend} if ours else {}
    arguments = ", ".join([*map(repr, positional), *(f"{key}={value!r}" for key, value in keywords.items())])
    return "repro" if ours else module, f"{'repro' if ours else module}.{name}({arguments})"
