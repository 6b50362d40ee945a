"""Whether a described call can be made at all. For calls that come from files and parameters."""

from __future__ import annotations

import re

from repro.records.arguments import ITEMSIZE, TensorSpec, broadcast
from repro.records.codec import RecordError, suggestion
from repro.records.contractions import CONV_DEFAULTS, ConvArgs
from repro.records.version1 import GRADIENTS, NO_TENSOR, OPERATORS, TENSOR_FIELDS, StoredCall

MAX_RANK = 64  # torch's own limit for most operations
MAX_BYTES = 2**63 - 1

_NEEDED = {"conv": {"weight", "conv"}, "matmul": {"weight"}, "permute": {"dims"}}
_NEEDED |= {name: {"weight", "conv", "grad_output"} for name in GRADIENTS}


def require(holds: bool, field: str, problem: str) -> None:
    if not holds:
        raise RecordError(problem, field)


def validated(call: StoredCall) -> StoredCall:
    """Raise a ``RecordError`` that names the first field which does not fit the others."""
    if call.op not in OPERATORS:  # the rest is checked against its schema when it runs
        problem = f"{suggestion(call.op, OPERATORS)} An operator is named like 'aten._softmax'"
        require(bool(re.fullmatch(r"\w+(\.\w+){1,2}", call.op)), "op", f"unknown {call.op[:80]!r}; {problem}")
        for name, spec in call.unpacked()[1].specs():
            validate_tensor(spec, name)
        return call
    require(call.input != NO_TENSOR, "input", "is missing")
    for name in ("weight", "grad_output", "conv", "dims"):
        needed = name in _NEEDED[call.op]
        problem = f"is {'needed' if needed else 'not used'} by {call.op!r}"
        require((getattr(call, name) is not None) == needed, name, problem)
    for name in TENSOR_FIELDS:
        if (spec := getattr(call, name)) is not None:
            validate_tensor(spec, name)
            problem = f"is {spec.dtype}, but the input is {call.input.dtype}"
            require(spec.dtype == call.input.dtype, f"{name}.dtype", problem)
    if call.dims is not None:
        rank = len(call.input.shape)
        problem = f"expected each of the {rank} dimensions once, got {call.dims}"
        require(sorted(call.dims) == list(range(rank)), "dims", problem)
        require(call.bias is None, "bias", "is not used by 'permute'")
    elif call.conv is not None:
        _validate_conv(call, call.conv)
    else:
        _validate_matmul(call)
    return call


def validate_tensor(spec: TensorSpec, field: str) -> None:
    if spec.dtype not in ITEMSIZE:
        problem = f"unknown dtype {spec.dtype!r}; {suggestion(spec.dtype, ITEMSIZE)}"
        raise RecordError(problem, f"{field}.dtype")
    rank = len(spec.shape)
    require(rank <= MAX_RANK, f"{field}.shape", f"has {rank} dimensions; the limit is {MAX_RANK}")
    _require_each(spec.shape, rank, 0, f"{field}.shape")
    _require_each(spec.strides, rank, 0, f"{field}.strides")
    require(spec.offset >= 0, f"{field}.offset", f"expected 0 or more, got {spec.offset}")
    extent = max(spec.numel, spec.offset + spec.span) * spec.itemsize
    require(extent <= MAX_BYTES, field, "spans 2^63 bytes or more")


def _require_each(values: tuple[int, ...], count: int, least: int, field: str) -> None:
    require(len(values) == count, field, f"expected {count} numbers, got {values}")
    problem = f"expected numbers from {least} to 2^63 - 1, got {values}"
    require(all(least <= value <= MAX_BYTES for value in values), field, problem)


def _validate_conv(call: StoredCall, args: ConvArgs) -> None:
    assert call.weight is not None
    x, w = call.input.shape, call.weight.shape
    require(3 <= len(x) <= 5, "input.shape", f"expected 3 to 5 dimensions, got {x}")
    _require_each(w, len(x), 1, "weight.shape")
    for name, least in CONV_DEFAULTS.items():
        _require_each(getattr(args, name), len(x) - 2, least, f"conv.{name}")
    problem = f"expected a divisor of the weight's {w[0]} channels, got {args.groups}"
    require(args.groups > 0 and w[0] % args.groups == 0, "conv.groups", problem)
    channels = w[0] if args.transposed else w[1] * args.groups
    require(x[1] == channels, "input.shape", f"has {x[1]} channels; the weight takes {channels}")
    y = call.output_shape
    require(min(y[2:]) > 0, "input.shape", f"{x} is too small for the kernel {w[2:]}")
    for name, shape in (("bias", y[1:2]), ("grad_output", y)):
        if (spec := getattr(call, name)) is not None:
            require(spec.shape == shape, f"{name}.shape", f"expected {shape}, got {spec.shape}")


def _validate_matmul(call: StoredCall) -> None:
    assert call.weight is not None
    a, b = call.input.shape, call.weight.shape
    for name, shape in (("input", a), ("weight", b)):
        require(len(shape) > 0, f"{name}.shape", "expected at least one dimension")
    fits = a[-1] == b[-2:][0] and broadcast(a[:-2], b[:-2]) is not None
    require(fits, "weight.shape", f"{a} cannot be multiplied by {b}")
    if call.bias is not None:
        bias, y = call.bias.shape, call.output_shape
        require(broadcast(bias, y) == y, "bias.shape", f"{bias} does not broadcast to {y}")
