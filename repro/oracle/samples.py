"""Values for a described call. They depend on nothing but the call, the seed and ``near``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from repro.oracle import functions, inputs
from repro.oracle.checking import sums_of
from repro.records import Args, Call, TensorSpec, signature
from repro.records.contractions import FACTORS, PERMUTE, Product, conv_gradient


def sample(call: Call, device: torch.device, seed: int, near: Mapping[str, Any]) -> Call:
    """A convolution or a matrix product gets exact inputs. ``near`` says where some tensors' values lie."""
    if call.is_function:
        return _of_function(call, device, seed, near)
    own = signature.of(call.op)
    if (unknown := call.args.keys() - own.types.keys()) and call.family != "matmul":
        raise ValueError(f"{call.op} has no argument {min(unknown)!r}; expected {', '.join(own.names)}")

    made = with_constants(call, device)
    if sums := sums_of(made):
        if gradient := conv_gradient(made.args):
            inputs.distinct(made.args[gradient]).zero_()
        bias = Product.of(call.op, made.args).bias if call.family in FACTORS else made.args.get("bias")
        inputs.fill_exact(sums, bias, 8 * seed)
    elif call.op == PERMUTE:
        inputs.fill_any(made.args.input, 8 * seed)
    else:
        # Beside floating-point tensors, integers are indices: these fit every dimension of the first one.
        floats = [spec for spec in call.stored.tensors() if "float" in spec.dtype or "complex" in spec.dtype]
        bounds = (0, min(floats[0].shape, default=1)) if floats else (1, 10)
        for index, (name, given) in enumerate(made.args.items()):
            for at, x in enumerate(given if isinstance(given, list) else [given]):
                _fill(x, 64 * seed + 2 * index + 1024 * at, near.get(name), bounds)
    return made


def with_constants(call: Call, device: torch.device) -> Call:
    """With all its operator's arguments as torch takes them. A described tensor is only allocated."""
    own, described = signature.of(call.op), signature.completed(call).args

    def value(kind: str, given: Any) -> Any:
        if isinstance(given, tuple):
            return [value(kind, item) for item in given]
        if isinstance(given, str) and "str" not in kind:
            return device if "Device" in kind else getattr(torch, given, None) or complex(given)
        return inputs.allocate(given, device) if isinstance(given, TensorSpec) else given

    names = dict.fromkeys([*own.names, *described])
    return Call(call.op, Args({name: value(own.types.get(name, ""), described[name]) for name in names}))


def _fill(x: Any, seed: int, near: float | None, bounds: tuple[int, int]) -> None:
    if isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex()):
        inputs.fill_reals(x, seed, near)
    elif isinstance(x, Tensor):
        inputs.fill_integers(x, seed, *((0, 2) if x.dtype is torch.bool else bounds))


def _of_function(call: Call, device: torch.device, seed: int, near: Mapping[str, Any]) -> Call:
    args = call.stored.unpacked()[1]  # in the order of a saved case, so that it gets the same values
    if args.get("gradient"):
        args["grad_output"] = TensorSpec.of(functions.forward_on_meta(call))
    for index, (name, spec) in enumerate(args.items()):
        if isinstance(spec, TensorSpec):
            classes = call.args.input.shape[:2][-1] if name == "target" else 2
            args[name] = inputs.allocate(spec, device)
            centre = near.get(name, 1 if name == "running_var" else None)
            _fill(args[name], 64 * seed + 2 * index, centre, (0, classes))
    if isinstance(mask := args.get("attn_mask"), Tensor) and mask.dtype == torch.bool:
        mask[..., 0] = True  # a row that sees nothing has no defined result
    return signature.completed(Call(call.op, args))
