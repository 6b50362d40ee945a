"""Fills in the template of a script."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from repro.oracle import effects
from repro.records import Call, Setup, TensorSpec, signature
from repro.reproducers import inputs, values
from repro.reproducers.signs import Sign, results_that_count

_MOST_COMPARED = 2**24  # elements of a tensor, for float64 on a CPU


class Source(str):
    """Code that stands in an argument's place."""

    def __repr__(self) -> str:
        return str(self)

    def t(self) -> Source:
        return Source(f"{self}.t()")


def as_source(call: Call, name: str, value: Any) -> Any:
    """An argument of a described call. A tensor is a variable that has its argument's name."""
    if any(isinstance(x, TensorSpec) for x in (value if isinstance(value, tuple) else [value])):
        return Source(name)
    if isinstance(value, tuple):
        return tuple(as_source(call, name, x) for x in value)
    kind = "str" if call.is_function else signature.of(call.op).types.get(name, "")
    if isinstance(value, str) and "str" not in kind:
        constant = getattr(torch, value, None)
        if isinstance(constant, torch.dtype | torch.memory_format | torch.layout):
            return Source(constant)
        return Source(
            "DEVICE" if "Device" in kind else f"complex({value!r})" if "j" in value else repr(value)
        )
    return as_number(value) if isinstance(value, float) else value


def by_operator(call: Call) -> str:
    """The source of a described call of one of the dispatcher's operators."""
    own, args = signature.of(call.op), signature.completed(call).args
    spelled = (
        f"{each.name}=" * each.kwarg_only + repr(as_source(call, name, args[name]))
        for name, each in zip(own.names, own.arguments, strict=True)
    )
    return f"torch.ops.{call.op}({', '.join(spelled)})"


@functools.cache
def templates() -> Any:
    import jinja2  # only a finding needs it

    folders = [Path(__file__).parents[1] / name for name in ("reproducers", "ops")]
    found = jinja2.Environment(
        loader=jinja2.FileSystemLoader(folders),
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        undefined=jinja2.StrictUndefined,
    )
    found.filters.update(repr=repr, docstring=_docstring, number=lambda x: repr(as_number(x)))
    return found


def as_number(value: float) -> Any:
    return value if math.isfinite(value) else Source(f"float('{value}')")


def _docstring(text: object) -> str:
    """Nothing in the text can end the docstring that it stands in."""
    printable = "".join(c if c.isprintable() or c == "\n" else "?" for c in str(text))
    return printable.replace("\\", "\\\\").replace('"', "'")


def of_call(
    setup: Setup,
    device: str,
    sign: Sign | None,
    *,
    title: str = "",
    not_finite: bool = False,
    values_file: Path | None = None,
    on_host: Collection[str] = (),
    call: Call | None = None,
    operands: Sequence[values.Operand] | None = None,
    **given: Any,
) -> str:
    """``sign`` is what the call shows on the script's inputs. With none, the script never says "right".

    ``on_host`` names the tensors that stay on the CPU. ``call`` is the setup's with all its tensors, and
    ``operands`` are the values to make up for those. ``given`` has the template's other variables.
    """
    call = call or setup.call
    operands = values.operands(call) if operands is None else operands
    helpers = [inputs.storage_size, inputs.saved if values_file else inputs.made_up]
    defaults: dict[str, Any] = {
        "modules": (),
        "leaf": None,
        "guarded": False,
        "is_users": not call.op.startswith(("aten.", "F.", "torch.")),
    }
    defaults |= {"errors_count": False, "timeout": 600, "reference_name": "float64", "compares": True}
    defaults |= {"template": "call.py.jinja", "is_sure": bool(sign), "repeats": sign and sign.at is None}
    if "expression" not in given:
        written = [*effects.outs(call), *effects.updated(call)]
        defaults |= {"expression": by_operator(call), "written": written}
    variables = {"written": ()} | defaults | given
    variables["compares"] = (
        variables["compares"] and call.extent <= _MOST_COMPARED and not values.must_fit(call)
    )
    return str(
        templates()
        .get_template(variables["template"])
        .render(
            variables,
            title=title,
            setup=setup,
            device=device,
            sign=sign,
            not_finite=not_finite,
            counted=results_that_count(call) if not_finite else None,
            values_file=values_file,
            on_host=on_host,
            operands={each.name: each for each in operands},
            arguments={name: call.args[name] for name, _ in call.tensors()},
            helpers="\n\n".join(map(inspect.getsource, helpers)),
        )
    )
