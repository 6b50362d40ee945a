"""One call: an operator's name, and its arguments by torch's names. It needs no torch."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from repro.records.arguments import Args, TensorSpec
from repro.records.codec import stored_as
from repro.records.validation import validated
from repro.records.version1 import StoredCall


@functools.cache
def family(op: str) -> str:
    """The name that all forms of an operator share: "cumsum" for "aten.cumsum.out" and for "aten::cumsum_".

    An operator of another library keeps its namespace, as in "mylib.scale".
    """
    namespace, name, *_ = (*op.replace("::", ".").split("."), "")
    name = name if name.endswith("__") else name.removesuffix("_")
    return name if namespace == "aten" else f"{namespace}.{name}"


@dataclass(slots=True, unsafe_hash=True)
class Call:
    """It holds tensors, or it is a description: then each tensor is a ``TensorSpec`` and each list a tuple.

    Only a description can be hashed, printed or stored.
    """

    op: str  # such as "aten.mm.out". "F.softmax" and "torch.add" stand for torch's functions.
    args: Args  # what aten calls `self` is "input" here

    @classmethod
    def of(cls, op: str, /, **args: Any) -> Call:
        """A description."""
        return cls(op, Args({name: tuple(x) if isinstance(x, list) else x for name, x in args.items()}))

    def but(self, **changes: Any) -> Call:
        return Call(self.op, Args(self.args, **changes))

    @property
    def family(self) -> str:
        return family(self.op)

    @property
    def is_function(self) -> bool:
        """Whether it names one of torch's functions, which has no schema and is made of operators."""
        return self.op.startswith(("F.", "torch."))

    @property
    def is_backward(self) -> bool:
        return "grad_output" in self.args

    def tensors(self) -> Iterator[tuple[str, TensorSpec]]:
        return self.args.specs()

    @property
    def extent(self) -> int:
        """The most elements that one tensor has or spans."""
        return max((max(spec.span, spec.numel) for _, spec in self.tensors()), default=0)

    @property
    def dtype(self) -> str:
        """That of the input, or else of the first tensor."""
        return next((spec.dtype for _, spec in sorted(self.tensors(), key=lambda x: x[0] != "input")), "")

    @property
    def stored(self) -> StoredCall:
        """As files hold it. That also has its ``bytes``, its ``work`` and the name of its ``function``."""
        return StoredCall.of(self.op, self.args)

    def __str__(self) -> str:
        return str(self.stored)


stored_as(Call, StoredCall, lambda call: call.stored, lambda stored: Call(*validated(stored).unpacked()))
