"""The arguments of a convolution or a matrix product in one form, whichever operator was called.

Version 1 of the stored format has them in these forms. They take tensors or their descriptions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from repro.records.arguments import Args

Shape = tuple[int, ...]

CONV, CONV_BACKWARD, PERMUTE = "aten.convolution", "aten.convolution_backward", "aten.permute_copy"
CONV_DEFAULTS = {"stride": 1, "padding": 0, "dilation": 1, "output_padding": 0}  # and the least valid values
# The ``output_mask`` that asks for one gradient of a convolution.
MASKS = {"input": (True, False, False), "weight": (False, True, False)}
# The names of the two factors. Where they do not start with "input", that is the tensor which is added.
FACTORS = {
    **dict.fromkeys(("mm", "bmm"), ("input", "mat2")),
    **dict.fromkeys(("vdot", "matmul"), ("input", "other")),
    **dict.fromkeys(("addmm", "_addmm_activation"), ("mat1", "mat2")),
    **dict.fromkeys(("baddbmm", "addbmm"), ("batch1", "batch2")),
    **{"dot": ("input", "tensor"), "linear": ("input", "weight"), "addmv": ("mat", "vec")},
}


@dataclass(frozen=True)
class ConvArgs:
    """What follows the bias in ``aten::convolution``, with one entry for each spatial dimension."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, args: Args) -> ConvArgs:
        """In aten one value may stand for all dimensions."""
        transposed, rank = bool(args.get("transposed")), len(args.weight.shape) - 2
        given = args.stride, args.padding, args.dilation, args.output_padding if transposed else [0]
        stride, padding, dilation, extra = (tuple(x) * rank if len(x) == 1 else tuple(x) for x in given)
        return cls(stride, padding, dilation, transposed, extra, args.groups)

    def output_shape(self, x: Sequence[int], w: Sequence[int]) -> Shape:
        sizes = []
        for dim, size in enumerate(x[2:]):
            reach = self.dilation[dim] * (w[2 + dim] - 1) + 1 - 2 * self.padding[dim]
            if self.transposed:
                sizes.append((size - 1) * self.stride[dim] + reach + self.output_padding[dim])
            else:
                sizes.append((size - reach) // self.stride[dim] + 1)
        return (x[0], w[1] * self.groups if self.transposed else w[0], *sizes)


def conv_gradient(args: Args) -> str | None:
    """Either "input" or "weight", if a call of ``convolution_backward`` computes only that one's gradient."""
    mask = tuple(args.get("output_mask") or ())
    return next((name for name in MASKS if MASKS[name] == mask), None)


class Product(NamedTuple):
    """``out = activation(alpha * a @ b + beta * bias)``."""

    a: Any
    b: Any
    bias: Any = None
    alpha: Any = 1
    beta: Any = 1
    summed: bool = False  # the batch is added up, as addbmm does
    activation: str | None = None  # "relu" or "gelu"
    out: Any = None

    @classmethod
    def of(cls, op: str, args: Args) -> Product:
        name = op.split(".")[1]
        in_place, name = name.endswith("_"), name.removesuffix("_")
        left, right = FACTORS[name]
        a, b, beta = args[left], args[right], args.get("beta", 1)
        bias = args.get("bias") if left == "input" else args.input
        return cls(
            a.conj() if name == "vdot" and hasattr(a, "conj") else a,
            b.t() if name == "linear" else b,
            None if beta == 0 else bias,  # which is then not read, even if it is NaN
            args.get("alpha", 1),
            beta or 1,
            name == "addbmm",
            ("gelu" if args.get("use_gelu") else "relu") if name == "_addmm_activation" else None,
            args.input if in_place else args.get("out"),
        )

    @property
    def is_scaled(self) -> bool:
        return bool(self.alpha != 1 or self.beta != 1 or self.summed or self.activation)

    @property
    def shape(self) -> Shape:
        return product_shape(self.a.shape, self.b.shape)[self.summed :]


def product_shape(a: Sequence[int], b: Sequence[int], broadcast: Any = np.broadcast_shapes) -> Shape:
    """Symbolic sizes need torch's ``broadcast``, whose first call takes a second to import sympy."""
    batch = broadcast(a[:-2], b[:-2]) if len(b) > 2 else a[:-2]
    return (*batch, *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def plain_product(a: Any, b: Any, bias: Any = None) -> tuple[str, Args]:
    """The operator and the arguments of ``a @ b + bias``. Where ``linear`` cannot do that, matmul adds it."""
    if bias is not None and len(b.shape) == 2:
        return "aten.linear", Args(input=a, weight=b.t(), bias=bias)
    return "aten.matmul", Args(input=a, other=b) if bias is None else Args(input=a, other=b, bias=bias)
