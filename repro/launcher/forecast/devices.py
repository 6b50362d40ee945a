"""Turns "cuda" into "meta" in the script's calls of torch, and back in the answers."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from repro.internals import settings
from repro.internals.dispatcher import tree_map_only
from repro.launcher.forecast import kernels, numbers, stops, tensors
from repro.launcher.forecast.tensors import Place, is_known, place_of
from repro.records import signature


class Devices(TorchFunctionMode):
    """torch turns a mode off while it runs, so all below it sees the tensors as they are."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in _ANSWERS and args[0].is_meta:
            return _ANSWERS[func](*args, **kwargs)
        if getattr(func, "__name__", "") == "__get__":
            return func(*args)
        if func in _TAKE_A_DEVICE:  # a number alone makes torch ask for the machine's accelerator
            given = [f"cuda:{args[0]}", *args[1:]] if args and type(args[0]) is int else args
            return func(*given, **kwargs)
        if func in _MOVES:
            return _MOVES[func](*args, **kwargs)
        if func in _READS and args[0].is_meta and place_of(args[0]) is not Place.META:
            if is_known(args[0]):
                return func(tensors.twin(args[0]), *args[1:], **kwargs)
            return _READS[func](*args, **kwargs)
        if func in _IF_FINITE and args[0].is_meta and not is_known(args[0]):
            return _filled(args[0], _IF_FINITE[func])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        implied = kernels.common_place(signature.tensors_of((args, kwargs)))
        device = kwargs["device"] if kwargs.get("device") is not None else settings.default_device(func)
        named = None if device is None else Place.named(device)
        if func in _FROM_DATA and (place := named or implied) is not None:
            return _from_data(func, args, kwargs, place)
        if named is not None:
            kwargs["device"] = "cpu" if named is Place.HOST else "meta"
        if func in (Tensor.__getitem__, Tensor.__setitem__) and args[0].is_meta:
            args = (args[0], _with_values(args[1]), *args[2:])
        with kernels.making_for(named, implied or Place.GPU):
            return func(*args, **kwargs)


@contextlib.contextmanager
def as_the_script_sees() -> Iterator[None]:
    """For its code that torch calls back, such as hooks and checkpoints."""
    mode = contextlib.nullcontext() if settings.has_function_mode(Devices) else Devices()
    with settings.with_function_modes(), mode, kernels.making_for(None):
        yield


def _move(x: Tensor, place: Place, dtype: Any = None, copy: bool = False, layout: Any = None) -> Tensor:
    options: dict[str, Any] = {"dtype": dtype or x.dtype, "memory_format": layout or torch.preserve_format}
    if place is place_of(x):
        return x.to(**options, copy=copy)
    if place_of(x) is Place.META:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    with kernels.making_for(place):
        return x.to("cpu" if place is Place.HOST and is_known(x) else "meta", **options, copy=True)


def _to(x: Tensor, *args: Any, copy: bool = False, memory_format: Any = None, **kwargs: Any) -> Tensor:
    given = [*args, *kwargs.values()]
    if other := [each for each in given if isinstance(each, Tensor)]:
        return _move(x, place_of(other[0]), other[0].dtype, copy, memory_format)
    device = next((each for each in given if type(each) in (str, int, torch.device)), None)
    dtype = next((each for each in given if isinstance(each, torch.dtype | type)), None)
    copy = copy or [each for each in args if isinstance(each, bool)][1:] == [True]
    return _move(x, place_of(x) if device is None else Place.named(device), dtype, copy, memory_format)


def _type(x: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """``x.type(torch.cuda.FloatTensor)``, as older scripts write it."""
    if dtype is None:
        return x.type().replace("meta.", {Place.GPU: "cuda.", Place.HOST: ""}.get(place_of(x), "meta."))
    if isinstance(dtype, torch.dtype):
        return x.type(dtype)
    module, _, name = (
        dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    ).rpartition(".")
    return _move(x, Place.GPU if module == "torch.cuda" else Place.HOST, getattr(torch, name).dtype)


def _set_data(x: Tensor, data: Tensor) -> None:
    """A parameter stays the same object as it moves, for tied weights and for an optimizer that holds it."""
    if x.is_meta == data.is_meta:
        x.data = data
    else:
        settings.replace_data(x, data)


def _from_data(func: Any, args: Any, kwargs: dict[str, Any], place: Place) -> Tensor:
    """torch would drop the values on their way to a meta tensor."""
    wants_gradient = kwargs.pop("requires_grad", False)
    if func is Tensor.new_tensor:
        func, kwargs["dtype"], args = torch.tensor, kwargs.get("dtype") or args[0].dtype, args[1:]
    data = args[0] if args else kwargs.get("data", kwargs.get("obj"))
    if isinstance(data, Tensor):
        copy = func is torch.tensor or bool(kwargs.get("copy"))
        result = _move(data.detach() if func is torch.tensor else data, place, kwargs.get("dtype"), copy)
    else:
        plain = tree_map_only(Tensor, _as_numbers, args) if signature.tensors_of(args) else args
        result = _move(func(*plain, **kwargs | {"device": "cpu"}), place)
    return result.requires_grad_() if wants_gradient else result


def _as_numbers(x: Tensor) -> Tensor:
    return (
        tensors.twin(x)
        if is_known(x)
        else torch.full(x.shape, numbers.guessed(), dtype=x.dtype, device="cpu")
    )


def _with_values(index: Any) -> Any:
    """A list of numbers in an index would become a meta tensor."""
    if isinstance(index, tuple):
        return tuple(_with_values(each) if not isinstance(each, tuple) else each for each in index)
    is_numbers = isinstance(index, list) and index and all(isinstance(each, int) for each in index)
    return torch.as_tensor(index, device="cpu") if is_numbers or isinstance(index, numpy.ndarray) else index


def _filled(x: Tensor, value: bool) -> Tensor:
    """A forecast takes the run in which all values stay finite."""
    with kernels.making_for(place_of(x)):
        if x.numel() <= tensors.MOST_KNOWN:
            return torch.full(x.shape, value, device="meta")
        return torch.full((), value, device="meta").expand(x.shape)


def _array(x: Tensor, dtype: Any = None, **_: Any) -> numpy.ndarray:
    one = torch.full((), numbers.guessed(), dtype=x.dtype, device="cpu").numpy()
    array = numpy.broadcast_to(one.astype(dtype or one.dtype), x.shape)
    return array.copy() if array.nbytes <= tensors.HOST_BUDGET else array


def _list(x: Tensor) -> Any:
    if x.numel() > tensors.MOST_KNOWN:
        stops.cannot_follow(f"it reads {x.numel():,} values into a list, and a forecast does not have them")
    return _nested(x.shape)


def _nested(shape: Any) -> Any:
    return [_nested(shape[1:]) for _ in range(shape[0])] if shape else numbers.Unknown()


def _address(x: Tensor) -> int:
    start = tensors.address(x.untyped_storage())
    return start + int(x.storage_offset()) * x.itemsize if start else 0


def _getter(name: str) -> Any:
    return getattr(Tensor, name).__get__


_ANSWERS: dict[Any, Callable[..., Any]] = {
    _getter("device"): lambda x: place_of(x).device,
    _getter("is_cuda"): lambda x: place_of(x) is Place.GPU,
    _getter("is_cpu"): lambda x: place_of(x) is Place.HOST,
    _getter("is_meta"): lambda x: place_of(x) is Place.META,
    Tensor.get_device: lambda x: tensors.own_gpu() if place_of(x) is Place.GPU else -1,
    Tensor.data_ptr: _address,
}
_MOVES: dict[Any, Callable[..., Any]] = {
    Tensor.to: _to,
    Tensor.cuda: lambda x, *_, memory_format=None, **__: _move(x, Place.GPU, layout=memory_format),
    Tensor.cpu: lambda x, memory_format=None: _move(x, Place.HOST, layout=memory_format),
    Tensor.type: _type,
    Tensor.type_as: lambda x, other: _to(x, other),
    Tensor.pin_memory: lambda x, *_, **__: x,
    Tensor.is_pinned: lambda x, *_, **__: False,
    Tensor.data.__set__: _set_data,  # type: ignore[attr-defined]
    settings.can_share_data: lambda *_: True,
}
# What each gives for a tensor whose values are unknown.
_READS: dict[Any, Callable[..., Any]] = {
    Tensor.item: numbers.Unknown,
    Tensor.tolist: _list,
    Tensor.numpy: _array,
    Tensor.__array__: _array,
    Tensor.__bool__: lambda x: numbers.branch(),
    Tensor.__index__: lambda x: numbers.Unknown().__index__(),
    Tensor.__int__: lambda x: numbers.guessed(),
    Tensor.__float__: lambda x: float(numbers.guessed()),
    Tensor.__format__: lambda x, _: "?",
}
_IF_FINITE = {
    getattr(owner, name): name == "isfinite"
    for owner in (torch, Tensor)
    for name in ("isfinite", "isnan", "isinf", "isposinf", "isneginf")
}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_TAKE_A_DEVICE = (torch.device, settings.parse_to)  # and make no tensor
