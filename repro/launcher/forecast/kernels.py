"""Runs one of torch's operators for the script: on meta tensors, and on their twins if all are known."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from repro.internals import autograd
from repro.internals.dispatcher import tree_map_only
from repro.launcher.forecast import numbers, ranks, stops, tensors
from repro.launcher.forecast.tensors import Place, place_of
from repro.records import signature
from repro.watch import meta_gpu

aten = torch.ops.aten

MOST_MULTIPLIED = 2**16  # elements in a convolution or a matmul that the CPU computes for its values

_META, _CPU = torch.device("meta"), torch.device("cpu")
_RESIZES = (aten.resize_.default, aten.resize_as_.default)
_BY_VALUES = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


class _Thread(threading.local):
    named: Place | None = None  # the device that the running function of torch was given
    implied: Place = Place.GPU  # where its tensors are, and so what it makes for itself


_thread = _Thread()
_on_host = tensors.Budget()


@contextlib.contextmanager
def making_for(named: Place | None, implied: Place = Place.GPU) -> Iterator[None]:
    """To torch's dispatcher every place is "meta", so the function that the script has called must say."""
    before = _thread.named, _thread.implied
    _thread.named, _thread.implied = named, implied
    try:
        yield
    finally:
        _thread.named, _thread.implied = before


def common_place(given: list[Tensor]) -> Place | None:
    places = {place_of(x) for x in given if x.is_meta}
    return next((each for each in (Place.GPU, Place.META, Place.HOST) if each in places), None)


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = signature.tensors_of((args, kwargs))
    if func is aten.lift_fresh.default and given[0].is_meta:  # from a Python list or number
        tensors.mark(given[0].untyped_storage(), _thread.named or _thread.implied)
    inherited, device = common_place(given), kwargs.get("device")
    if isinstance(device, torch.device) and device.type == "cuda":  # from C++, as in DataParallel
        kwargs, place = kwargs | {"device": _META}, Place.GPU
    elif device == _META:
        place = _thread.named or inherited or _thread.implied
    elif inherited is None:
        return func(*args, **kwargs) if given else _make_on_host(func, args, kwargs)
    else:
        place = inherited
    if place is Place.META:
        return func(*args, **kwargs)
    known = all(map(tensors.is_known, given))
    if func.namespace == "c10d":
        return _collective(func, args, kwargs, given, known)
    written = _written(func, args, kwargs)
    if device == _CPU or func is aten._local_scalar_dense.default or not all(x.is_meta for x in written):
        return _on_twins(func, args, kwargs) if known else _read_unknown(func, args, kwargs, written)
    try:
        result = _on_meta(func, args, kwargs, place)
    except Exception as error:
        if not _BY_VALUES.intersection(func.tags) and not isinstance(error, NotImplementedError):
            raise
        return _without_meta_kernel(func, args, kwargs, place, known)
    made = _mark(result, place)
    is_cheap = all(map(tensors.can_be_known, made)) and not _is_costly(func, given + made)
    if known and (made or written) and is_cheap:
        with contextlib.suppress(RuntimeError):  # the CPU has no such kernel
            real = signature.tensors_of(_on_twins(func, args, kwargs))
            for x, values in zip(signature.tensors_of(result), real, strict=True):
                if any(x is each for each in made):
                    tensors.remember(x, values)
            return result
    if func is not aten._amp_foreach_non_finite_check_and_unscale_.default:  # it finds nothing
        for x in written:
            tensors.forget(x)
    return result


def _is_costly(func: Any, involved: list[Tensor]) -> bool:
    return func.overloadpacket in flop_registry and any(x.numel() > MOST_MULTIPLIED for x in involved)


def _collective(func: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor], known: bool) -> Any:
    """Whether one rank knows its values says nothing about the others, so only integers are really sent."""
    if known and not any(x.is_floating_point() for x in given):
        ranks.wait(_on_twins(func, args, kwargs))
    else:
        for x in signature.tensors_of(args[0]):
            tensors.forget(x)
    return ranks.finished(func, args)


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    own = signature.of(func.name())
    if not (own.updated or own.outs) or (torch.Tag.inplace_view in func.tags and func not in _RESIZES):
        return []
    bound = own.bind(args, kwargs)
    return signature.tensors_of([bound[name] for name in (*own.updated, *own.outs)])


def _mark(result: Any, place: Place) -> list[Tensor]:
    """Returns those of its tensors that are new."""
    dense = (x for x in signature.tensors_of(result) if x.is_meta and x.layout == torch.strided)
    made = [x for x in dense if tensors.note_of(x) is None]
    for x in made:
        tensors.mark(x.untyped_storage(), place)
    return made


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any], place: Place) -> Any:
    if place is Place.HOST:
        args, kwargs = tree_map_only(Tensor, _beside_meta, (args, kwargs))
    return meta_gpu.run(func, args, kwargs)


def _beside_meta(x: Tensor) -> Tensor:
    return x if x.is_meta or not x.dim() else signature.meta_tensor(x)


def _on_twins(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, tensors.twin, (args, kwargs))
    return func(*args, **(kwargs | {"device": _CPU} if "device" in kwargs else kwargs))


def _read_unknown(func: Any, args: Any, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    """A call whose result is real, although its arguments have no values."""
    if func is aten._local_scalar_dense.default:
        return float(numbers.guessed()) if args[0].is_floating_point() else numbers.Unknown().__index__()
    if written:
        if autograd.current_node() is None:
            stops.guess("writes values that a forecast does not have into a tensor on the host")
        return args[0] if signature.of(func.name()).schema.returns else None
    if func is aten._to_copy.default:
        return torch.full_like(args[0], numbers.STAND_IN, dtype=kwargs.get("dtype"), device=_CPU)
    return func(*args, **kwargs)


def _without_meta_kernel(func: Any, args: Any, kwargs: dict[str, Any], place: Place, known: bool) -> Any:
    if not known and torch.Tag.data_dependent_output in func.tags:  # such as torch.equal
        return numbers.branch()
    if not known and torch.Tag.dynamic_output_shape in func.tags:
        stops.cannot_follow(
            f"the shape of {func} depends on a tensor's values, which a forecast does not have"
        )
    if not known:
        stops.cannot_follow(f"{func} has no meta kernel; torch.library.register_fake gives it one")

    def placed(values: Tensor) -> Tensor:
        x = torch.empty_like(values, device=_META)
        tensors.mark(x.untyped_storage(), place)
        tensors.remember(x, values)
        return x

    return tree_map_only(Tensor, placed, _on_twins(func, args, kwargs))


def _make_on_host(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A factory. Models and inputs are often made on the host and then moved, so large ones get no memory."""
    if (
        "device" not in kwargs
        or func.namespace != "aten"
        or kwargs.get("layout") not in (None, torch.strided)
    ):
        return func(*args, **kwargs)
    result = func(*args, **kwargs | {"device": _META})
    if _on_host.allows(result.untyped_storage().nbytes()):
        result = func(*args, **kwargs)
        _on_host.charge(result.untyped_storage())
    _mark(result, Place.HOST)
    return result
