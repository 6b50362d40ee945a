"""A call as version 1 of the stored format has it, and as messages show it.

The format spells convolutions, matmuls and permutes in its own way. Any other call is stored as it is.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

from repro.records import contractions
from repro.records.arguments import Args, Argument, TensorSpec, compact
from repro.records.codec import OMIT_DEFAULT, RecordError
from repro.records.contractions import CONV_DEFAULTS, FACTORS, MASKS, ConvArgs, Product

NO_TENSOR = TensorSpec((), (), "")
TENSOR_FIELDS = ("input", "weight", "bias", "grad_output")
GRADIENTS = {"conv_grad_input": "input", "conv_grad_weight": "weight"}
# The operator that each of the format's own names stands for.
OPERATORS = {"conv": contractions.CONV, **dict.fromkeys(GRADIENTS, contractions.CONV_BACKWARD)}
OPERATORS |= {"matmul": "aten.matmul", "permute": contractions.PERMUTE}


def stored_name(op: str, gradient: str | None = None) -> str:
    if op == contractions.CONV_BACKWARD:
        return f"conv_grad_{gradient}" if gradient else op
    return next((name for name in OPERATORS if OPERATORS[name] == op), op)


def listed(args: dict[str, Any]) -> tuple[Argument, ...]:
    return tuple(Argument(name, tuple(x) if isinstance(x, list) else x) for name, x in args.items())


@dataclass(frozen=True)
class StoredCall:
    op: str
    input: TensorSpec = field(default=NO_TENSOR, metadata=OMIT_DEFAULT)  # a matmul's left operand
    weight: TensorSpec | None = None  # and its right one
    bias: TensorSpec | None = None
    grad_output: TensorSpec | None = None
    conv: ConvArgs | None = None
    dims: tuple[int, ...] | None = None  # of a permute
    arguments: tuple[Argument, ...] = field(default=(), metadata=OMIT_DEFAULT)  # all others

    @classmethod
    def of(cls, op: str, args: Args) -> StoredCall:
        """A call that lacks something for the format's own spelling keeps its operator's name."""
        tensors = {name: x for name, x in args.items() if isinstance(x, TensorSpec)}
        fields: dict[str, Any] = {name: tensors[name] for name in TENSOR_FIELDS if name in tensors}
        name, (namespace, _, form) = stored_name(op, contractions.conv_gradient(args)), op.partition(".")
        factors = FACTORS.get(form.removesuffix(".out").removesuffix("_")) if namespace == "aten" else None
        if factors and {"input", *factors} <= tensors.keys():
            return cls._of_product(Product.of(op, args), None if form in ("matmul", "linear") else form)
        lists = [isinstance(args.get(each), tuple) for each in ("stride", "padding", "dilation")]
        if name in ("conv", *GRADIENTS) and "weight" in fields and "groups" in args and all(lists):
            return cls(name, **fields, conv=ConvArgs.of(args))
        if name == "permute" and isinstance(args.get("dims"), tuple):
            return cls(name, **fields, dims=tuple(dim + len(args.dims) * (dim < 0) for dim in args.dims))
        return cls(op, **fields, arguments=listed({key: x for key, x in args.items() if key not in fields}))

    @classmethod
    def _of_product(cls, product: Product, form: str | None) -> StoredCall:
        options = {
            "alpha": None if product.alpha == 1 else product.alpha,
            "beta": None if product.beta == 1 else product.beta,
            "summed": product.summed or None,
            "activation": "tanh" if product.activation == "gelu" else product.activation,
            "form": form,
            "out": product.out,
        }
        given = listed({name: x for name, x in options.items() if x is not None})
        return cls("matmul", product.a, product.b, product.bias, arguments=given)

    def unpacked(self) -> tuple[str, Args]:
        """The inverse of ``of``."""
        fields = {name: x for name in TENSOR_FIELDS if (x := getattr(self, name)) not in (None, NO_TENSOR)}
        rest = {each.name: each.value for each in self.arguments}
        if self.op == "matmul" and "form" in rest:
            return self._as_product(Args(rest))
        if self.op == "matmul":
            return contractions.plain_product(self.input, self.weight, self.bias)
        op = OPERATORS.get(self.op, self.op)
        if self.op == "permute":
            return op, Args(input=self.input, dims=self.dims)
        if self.op in GRADIENTS:
            return op, Args(fields, **vars(self.conv), output_mask=MASKS[GRADIENTS[self.op]])
        if self.op == "conv":
            return op, Args(fields, bias=self.bias, **vars(self.conv))
        return op, Args(fields | rest)

    def _as_product(self, rest: Args) -> tuple[str, Args]:
        form = str(rest.form)
        if not (factors := FACTORS.get(name := form.removesuffix(".out").removesuffix("_"))):
            raise RecordError(f"form is {form!r}; expected a matmul operator, such as 'addmm' or 'mm.out'")
        args = Args(zip(factors, (self.input, self.weight), strict=True))
        if "input" not in args:  # with a beta of 0, the tensor that is added was not stored
            unread = rest.get("out") or TensorSpec.dense((), self.input.dtype)
            args |= {"input": self.bias or unread, "alpha": rest.get("alpha", 1)}
            args["beta"] = rest.get("beta", 1) if self.bias else 0
        if name == "_addmm_activation":
            args["use_gelu"] = rest.get("activation") != "relu"
        if form.endswith(".out"):
            args["out"] = rest.get("out") or TensorSpec.dense((0,), self.input.dtype)
        return f"aten.{form}", args

    def tensors(self) -> list[TensorSpec]:
        values = [getattr(self, name) for name in TENSOR_FIELDS] + [each.value for each in self.arguments]
        items = [x for value in values for x in (value if isinstance(value, tuple) else [value])]
        return [x for x in items if isinstance(x, TensorSpec) and x != NO_TENSOR]

    @property
    def output_shape(self) -> tuple[int, ...]:
        """For the format's own names: the shape of the forward call's output, also for a gradient."""
        if self.dims is not None:
            return tuple(self.input.shape[dim] for dim in self.dims)
        assert self.weight is not None
        if self.conv is not None:
            return self.conv.output_shape(self.input.shape, self.weight.shape)
        return Product(self.input, self.weight).shape

    @property
    def bytes(self) -> int:
        """The memory that the operands take, and for the format's own names the result too."""
        operands = sum((spec.offset + spec.span) * spec.itemsize for spec in self.tensors())
        if self.op not in OPERATORS:
            return operands
        result = getattr(self, GRADIENTS[self.op]).shape if self.op in GRADIENTS else self.output_shape
        return operands + math.prod(result) * self.input.itemsize

    @property
    def work(self) -> int:
        """Multiply-adds of a convolution or matmul. For any other call, the elements that it reads."""
        if self.op not in OPERATORS or self.weight is None:
            return sum(spec.numel for spec in self.tensors())
        if self.conv is None:
            return math.prod(self.output_shape) * self.input.shape[-1]
        smaller_side = self.input.shape if self.conv.transposed else self.output_shape
        return math.prod(smaller_side) * math.prod(self.weight.shape[1:])

    @property
    def function(self) -> str:
        """The torch function of the forward call, such as "conv_transpose2d", or the operator."""
        if self.conv is None:
            return self.op.removeprefix("aten.")
        return f"conv{'_transpose' if self.conv.transposed else ''}{len(self.conv.stride)}d"

    def __str__(self) -> str:
        dtype = next((spec.dtype for spec in self.tensors()), "")
        head = f"{GRADIENTS[self.op]} gradient of " if self.op in GRADIENTS else ""
        head += f"{self.function} {dtype}"
        if self.op not in OPERATORS:
            given = {name: x for name, x in self.unpacked()[1].items() if x is not None}
            return ", ".join([head, *(f"{name} {_spelled(x, dtype)}" for name, x in given.items())])
        if self.dims is not None:
            parts = [f"{head} {self.input}", f"dims {compact(self.dims)}"]
        elif self.conv is None:
            parts = [f"{head} {self.input} @ {self.weight}"]
        else:
            parts = [head, f"input {self.input}", f"weight {self.weight}"]
            for name, default in CONV_DEFAULTS.items():
                if set(values := getattr(self.conv, name)) != {default}:
                    parts.append(f"{name} {compact(values)}")
            if self.conv.groups != 1:
                parts.append(f"groups {self.conv.groups}")
        scales = [f"{each.name} {each.value}" for each in self.arguments if each.name in ("alpha", "beta")]
        return ", ".join([*parts, *["bias"] * (self.bias is not None), *scales])


def _spelled(value: Any, dtype: str) -> str:
    if isinstance(value, tuple):
        return compact([*(_spelled(item, dtype) for item in value[:8]), *["..."] * (len(value) > 8)])
    other_dtype = isinstance(value, TensorSpec) and value.dtype != dtype
    return f"{value.dtype} {value}" if other_dtype else str(value)
