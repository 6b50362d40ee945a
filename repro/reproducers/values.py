"""A call's tensors in a file, or made up."""

from __future__ import annotations

import io
import math
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from repro.oracle import samples
from repro.oracle.inputs import distinct
from repro.records import Args, Call, TensorSpec
from repro.reproducers import inputs
from repro.runtime.planner import describe

MOST_BYTES = 2**30  # of one call's saved values
_MEASURED = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)


class Operand(NamedTuple):
    """One tensor of a call, with the values that are made up for it."""

    name: str  # of its argument, and for one of a list its place there, as in "tensors.2"
    spec: TensorSpec
    seed: int
    low: float
    high: float

    @property
    def size(self) -> int:
        return inputs.storage_size(self.spec.shape, self.spec.strides, self.spec.offset)

    def view(self, storage: Tensor) -> Tensor:
        return storage.as_strided(self.spec.shape, self.spec.strides, self.spec.offset)


def named(args: Args) -> Iterator[tuple[str, Any]]:
    """The tensors, or their descriptions."""
    for name, value in args.items():
        items = enumerate(value) if isinstance(value, list | tuple) else [(None, value)]
        for at, x in items:
            if isinstance(x, Tensor | TensorSpec):
                yield name if at is None else f"{name}.{at}", x


def replaced(call: Call, new: Callable[[str, Any], Any]) -> Call:
    """With ``new(name, tensor)`` in the place of each tensor."""
    made = {name: new(name, x) for name, x in named(call.args)}

    def value(name: str, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return [made.get(f"{name}.{at}", x) for at, x in enumerate(given)]
        return made.get(name, given)

    return Call(call.op, Args({name: value(name, given) for name, given in call.args.items()}))


def operands(call: Call) -> list[Operand]:
    """Of a described call. Beside floats, integers are indices that fit the first tensor of floats."""
    specs = list(named(call.args))
    floats = [spec for _, spec in specs if is_inexact(spec)]
    indices = (0, max(min(floats[0].shape, default=1), 1)) if floats else (1, 10)

    def bounds(name: str, spec: TensorSpec) -> tuple[float, float]:
        if is_inexact(spec):
            return (0.5, 2.0) if name.endswith(("_var", "_sqs")) else (-2.0, 2.0)  # those are variances
        if name == "offsets":  # they must rise from 0, so all are 0
            return 0, 1
        return (0, 2) if spec.dtype == "bool" else indices

    return [Operand(name, spec, at + 1, *bounds(name, spec)) for at, (name, spec) in enumerate(specs)]


def operands_like(call: Call) -> list[Operand]:
    """With the ranges of the call's own values, so this is not for a user's data."""
    found = []
    for own, (_, x) in zip(operands(describe(call)), named(call.args), strict=True):
        if x.numel() and x.dtype in _MEASURED and own.name != "offsets":
            low, high = (each.item() for each in (distinct(x).amin(), distinct(x).amax()))
            if math.isfinite(low) and math.isfinite(high):
                own = own._replace(low=low, high=high + (not x.is_floating_point()))
        found.append(own)
    return found


def is_inexact(spec: TensorSpec) -> bool:
    return "float" in spec.dtype or "complex" in spec.dtype


def has_integers(call: Call) -> bool:
    """Made-up or sliced ones may be indices out of range, which a kernel does not survive."""
    return any(not is_inexact(spec) and spec.dtype != "bool" for _, spec in named(describe(call).args))


def must_fit(call: Call) -> bool:
    """Whether it is a gradient whose inputs only a real forward pass can give."""
    return "backward" in call.family and (has_integers(call) or "query" in call.args)


def made_up(
    call: Call, given: Sequence[Operand], device: torch.device, on_host: Collection[str] = ()
) -> Call:
    """A described call, with the values that a script makes up."""
    by_name = {each.name: each for each in given}

    def new(name: str, spec: TensorSpec) -> Tensor:
        own, place = by_name[name], "cpu" if name in on_host else str(device)
        return own.view(
            inputs.made_up(own.size, getattr(torch, spec.dtype), place, own.seed, own.low, own.high)
        )

    made = replaced(call, new)
    return made if call.is_function else samples.with_constants(made, device)


def packed(call: Call) -> bytes:
    """The content of a file. It has only the call's own elements, and zeros in the gaps between them."""
    own = {each.name: each for each in operands(describe(call))}
    if (total := sum(each.size * each.spec.itemsize for each in own.values())) > MOST_BYTES:
        raise ValueError(f"they take {total / 2**30:.3g} GiB, and the limit is {MOST_BYTES >> 30} GiB")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, x in named(call.args):
            storage = torch.zeros(own[name].size, dtype=x.dtype, device="cpu")
            distinct(own[name].view(storage)).copy_(distinct(x.detach()))
            archive.writestr(name, storage.view(torch.uint8).numpy().tobytes())
    return content.getvalue()


def load(call: Call, file: str) -> None:
    """Overwrite the call's tensors with those of a file. A ``ValueError`` says why that cannot be done."""
    try:
        with zipfile.ZipFile(file) as archive:
            sizes = {each.filename: each.file_size for each in archive.infolist()}
        for own, (name, x) in zip(operands(describe(call)), named(call.args), strict=True):
            if sizes.get(name) != own.size * own.spec.itemsize:
                raise ValueError(f"{file} holds no values that fit {name}")
            distinct(x).copy_(distinct(own.view(inputs.saved(file, name, x.dtype, "cpu"))))
    except (OSError, zipfile.BadZipFile) as error:
        raise ValueError(f"the values in {file} cannot be read: {error}") from None
