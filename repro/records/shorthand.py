"""A case that is written by hand needs only an operation, shapes and a dtype. This fills in the rest."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from repro.records import version1
from repro.records.arguments import ITEMSIZE, Argument, TensorSpec
from repro.records.builders import conv_call
from repro.records.calls import Call
from repro.records.codec import RecordError, decode, encode, suggestion, within
from repro.records.contractions import CONV_DEFAULTS
from repro.records.functions import FUNCTIONS, OPERATORS, function_call, tensor_names
from repro.records.validation import MAX_RANK, require, validate_tensor
from repro.records.version1 import GRADIENTS, TENSOR_FIELDS, StoredCall

_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_DTYPES |= {"double": "float64", "fp64": "float64", "long": "int64"}
_CONVS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_PRODUCTS = ("matmul", "mm", "bmm", "mv", "linear")
_NAMES = [*_CONVS, "conv", *GRADIENTS, *_PRODUCTS, "permute", "transpose", *FUNCTIONS, *OPERATORS]
_VALUE: Any = bool | int | float | str | tuple[bool | int | float, ...]


def dtype_named(name: Any) -> str:
    """From any usual spelling, such as "torch.half" or "BF16"."""
    plain = str(name).strip().lower().removeprefix("torch.")
    dtype = _DTYPES.get(plain, plain)
    require(dtype in ITEMSIZE, "dtype", f"unknown {plain[:40]!r}; {suggestion(plain[:40], ITEMSIZE)}")
    return dtype


def is_short(document: Any) -> bool:
    """Whether it is a call's own fields, with no object around them."""
    return isinstance(document, dict) and ("op" in document or "operation" in document)


def nested(document: dict[str, Any], outer: Collection[str], key: str) -> dict[str, Any]:
    """Move all fields but the ``outer`` ones into an object of their own."""
    require(key not in document, key, "is given beside an operation; expected one of the two")
    inner = {name: value for name, value in document.items() if name not in outer}
    return {**{name: document[name] for name in document if name in outer}, key: inner}


def expand_call(given: Any) -> Any:
    """Turn a hand-written call into the stored form. Anything else is returned as it is."""
    if not is_short(given) or _is_complete(given):
        return given
    fields = _Fields({name: value for name, value in given.items() if value is not None})
    spelled = fields.pop("op", None) or fields.pop("operation", "")
    require(isinstance(spelled, str), "op", f"expected a name, got {reprlib.repr(spelled)}")
    name = re.sub(r"^(torch\.)?(nn\.functional\.|f\.|linalg\.)?", "", spelled.strip().lower())[:100]
    call: Call | StoredCall
    if name.startswith("conv") and name in _NAMES:
        call = _convolution(name, fields)
    elif name in _PRODUCTS:
        call = _product(name, fields)
    elif name in ("permute", "transpose"):
        call = _permutation(name, fields)
    elif name in _NAMES:
        call = _function(name, fields)
    else:
        require("." in name, "op", f"unknown {name!r}; {suggestion(name, _NAMES)}")
        call = _operator(spelled.strip().removeprefix("torch.ops."), fields)
    fields.refuse_the_rest()
    return encode(call)


def _is_complete(call: dict[str, Any]) -> bool:
    """Whether it is already a full stored call, so that nothing needs filling in."""
    op, tensors = str(call.get("op")), [call[name] for name in TENSOR_FIELDS if call.get(name) is not None]
    stored = "." in op or op in version1.OPERATORS
    needed = {"conv", "grad_output"} if "_grad_" in op else {"conv"} if op == "conv" else set()
    if ("." not in op and not needed <= call.keys()) or not call.keys() <= StoredCall.__annotations__.keys():
        return False
    conv = call.get("conv")
    whole = all(isinstance(x, dict) and {"strides", "dtype"} <= x.keys() for x in tensors)
    return stored and whole and not (isinstance(conv, dict) and len(conv) < 6)


class _Fields(dict[str, Any]):
    """What the file says of a call. Reading a field takes it out."""

    def __init__(self, given: dict[str, Any]) -> None:
        super().__init__(given)
        self._known = ["op", "dtype", "shape", "shapes"]
        self._dtype = dtype_named(self.pop("dtype")) if "dtype" in self else None
        self._last = self.option("channels_last", bool, False)

    def option(self, name: str, kind: Any, default: Any = None) -> Any:
        self._known.append(name)
        with within(name):
            return decode(kind, self.pop(name)) if name in self else default

    def tensors(self, names: list[str], needed: int) -> dict[str, TensorSpec]:
        """By their names, or as "shapes" in their order. "shape" is the first."""
        listed = self.pop("shapes", None) or ([self.pop("shape")] if "shape" in self else [])
        problem = f"expected a list of up to {len(names)} shapes, for {', '.join(names)}"
        require(isinstance(listed, list) and len(listed) <= len(names), "shapes", problem)
        for name, shape in zip(names, listed, strict=False):
            require(name not in self, name, "is given twice")
            self[name] = shape
        self._known += names
        for name in names[:needed]:
            if name not in self:
                self.refuse_the_rest(near=name)
                raise RecordError("is missing; expected a shape, such as [1, 16, 64, 64]", name)
        given = [name for name in names if isinstance(self.get(name), list | dict) or name in names[:needed]]
        return {name: self._tensor(name) for name in given}

    def _tensor(self, name: str) -> TensorSpec:
        given = self.pop(name)
        given = given if isinstance(given, dict) else {"shape": given}
        with within(name):
            own = {"target": "int64", "index": "int64", "attn_mask": "bool"}.get(name, self._dtype)
            require(bool(given.get("dtype", own)), "dtype", "is missing; expected one such as 'bfloat16'")
            dtype = dtype_named(given.get("dtype", own))
            self._dtype = self._dtype or dtype
            spec = decode(TensorSpec, {"strides": [], **given, "dtype": dtype})
            require(len(spec.shape) <= MAX_RANK, "shape", f"has more than {MAX_RANK} dimensions")
        if "strides" not in given:
            last = self._last and len(spec.shape) in (4, 5) and name in ("input", "weight", "grad_output")
            dense = (TensorSpec.channels_last if last else TensorSpec.dense)(spec.shape, dtype)
            spec = replace(dense, offset=spec.offset)
        validate_tensor(spec, name)
        return spec

    def refuse_the_rest(self, near: str | None = None) -> None:
        for name in self:
            advice = suggestion(name[:100], self._known)
            require(near is not None and repr(near) not in advice, name[:100], f"unknown field; {advice}")


def _convolution(name: str, fields: _Fields) -> StoredCall:
    fields.update(fields.option("conv", dict[str, Any], {}))
    tensors = fields.tensors(["input", "weight", "bias", "grad_output"], 2)
    x, w = tensors["input"].shape, tensors["weight"].shape
    ranks = (int(name[-2]) + 2,) if name in _CONVS else (3, 4, 5)
    require(len(x) in ranks, "input.shape", f"expected {' or '.join(map(str, ranks))} dimensions, got {x}")
    require(len(w) == len(x), "weight.shape", f"expected {len(x)} dimensions, got {w}")
    options = {"groups": fields.option("groups", int, 1)}
    options["transposed"] = fields.option("transposed", bool, "transpose" in name)
    for option, default in CONV_DEFAULTS.items():
        value = options[option] = fields.option(option, int | tuple[int, ...], default)
        least = min(value, default=-1) if isinstance(value, tuple) else value
        fits = least >= default and (isinstance(value, int) or len(value) == len(x) - 2)
        require(fits, option, f"expected one number or {len(x) - 2}, each {default} or more, got {value}")
    options["gradient"] = _gradient(fields, GRADIENTS.values()) or GRADIENTS.get(name)
    call = conv_call(x, w, tensors["input"].dtype, bias=fields.option("bias", bool, False), **options).stored
    if call.grad_output and tensors["input"].layout == "channels-last":
        call = replace(call, grad_output=TensorSpec.channels_last(call.grad_output.shape, call.input.dtype))
    return replace(call, **tensors)  # type: ignore[arg-type]


def _gradient(fields: _Fields, names: Collection[str]) -> str | None:
    gradient = fields.option("gradient", str)
    require(gradient in (None, *names), "gradient", f"expected one of {', '.join(names)}")
    return gradient  # type: ignore[no-any-return]


def _product(name: str, fields: _Fields) -> StoredCall:
    for other in {"other", "mat2"} & fields.keys() if "weight" not in fields else ():
        fields["weight"] = fields.pop(other)
    tensors = fields.tensors(["input", "weight", "bias"], 2)
    x, w = tensors["input"], tensors["weight"]
    if name == "linear":
        require(len(w.shape) == 2, "weight.shape", f"expected 2 dimensions, got {w.shape}")
        w = w.t()
    bias = TensorSpec.dense(w.shape[-1:], x.dtype) if fields.option("bias", bool) else tensors.get("bias")
    return StoredCall("matmul", x, w, bias)


def _permutation(name: str, fields: _Fields) -> StoredCall:
    x = fields.tensors(["input"], 1)["input"]
    dims = list(range(rank := len(x.shape)))
    if name == "permute":
        given = fields.option("dims", tuple[int, ...], dims[::-1])
        return StoredCall("permute", x, dims=tuple(dim + rank * (dim < 0) for dim in given))
    first, second = fields.option("dim0", int, -2), fields.option("dim1", int, -1)
    for field, dim in (("dim0", first), ("dim1", second)):
        require(-rank <= dim < rank, field, f"expected one of the {rank} dimensions, got {dim}")
    dims[first], dims[second] = dims[second], dims[first]
    return StoredCall("permute", x, dims=tuple(dims))


def _function(name: str, fields: _Fields) -> Call:
    args: dict[str, Any] = {**fields.tensors(tensor_names(name), 1)}
    for each in [each for each in (FUNCTIONS | OPERATORS)[name] if each not in tensor_names(name)]:
        if (value := fields.option(each, _VALUE)) is not None:
            args[each] = value
    for each in fields.keys() & tensor_names(name):
        raise RecordError(f"expected a shape, got {reprlib.repr(fields[each])}", each)
    call = function_call(name, args)
    floats = [each for each, spec in call.tensors() if "float" in spec.dtype]
    if name in FUNCTIONS and (gradient := _gradient(fields, floats)):
        return function_call(name, args | {"gradient": gradient})
    return call


def _operator(op: str, fields: _Fields) -> Call:
    """A list is a shape only for the usual names of tensors. Any other is given as {"shape": ...}."""
    others = [name for name, x in fields.items() if isinstance(x, dict) and name not in TENSOR_FIELDS]
    args: dict[str, Any] = {**fields.tensors([*TENSOR_FIELDS, *others], 0)}
    args |= {each.name: each.value for each in fields.option("arguments", tuple[Argument, ...], ())}
    return Call.of(op, **args | {name: fields.option(name, _VALUE) for name in list(fields)})
