"""A call of any size for each form of an operator that is listed as safe, made from its schema."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from repro.internals.dispatcher import has_kernel
from repro.ops.safe import families as safe
from repro.records import Args, TensorSpec, signature
from repro.records.calls import family
from repro.records.signature import Signature

WIDTH = 1000  # of a row: no power of two, so that a wrapped offset lands in another column
_BY_ELEMENTS = ("gather", "scatter", "scatter_add", "scatter_reduce")  # they have an index for each value
_FEW = 4096  # indices into a large table
Make = Callable[..., TensorSpec]  # from a shape, and perhaps a dtype, to a tensor in the layout that is tried


class Variant(NamedTuple):
    """One way to make a call large."""

    name: str
    arguments: Callable[[int, Make], Args]  # for so many rows; the schema gives the others
    periodic: bool = True  # repeating the rows of a small call repeats its results


def forms(device: str) -> Iterator[Signature]:
    """One overload for each list of arguments. In-place and ``out=`` forms run the same kernels."""
    for name in sorted(safe.FAMILIES):
        found: dict[tuple[Any, ...], Signature] = {}
        every = signature.forms_of(name)
        for form in sorted(every, key=lambda each: (bool(each.outs), bool(each.updated))):
            overload = form.operator.name()
            writes = form.updated or name.startswith("_foreach")
            lists = name in safe.ON_LISTS and writes and not form.outs
            if has_kernel(overload, device) or lists or name in ("copy", "constant_pad_nd"):
                key = tuple((each, kind) for each, kind in form.types.items() if each not in form.outs)
                found.setdefault(key, _plainest(form))
        yield from found.values()


def _plainest(form: Signature) -> Signature:
    if family(form.op) == "copy":
        return signature.of("aten.copy_")
    return (form.functional or form) if form.outs else form


_VALUES: dict[str, Any] = {"min": -1, "max": 1, "min_val": -1, "max_val": 1, "from": 0, "to": 100}  # bounds
_VALUES |= {"threshold": 0.5, "lambd": 0.5, "weight": 0.25, "negative_slope": 0.25, "n": 2, "decimals": 1}
_VALUES |= {"rounding_mode": "floor", "reduce": "amax", "train": True, "keepdim": False}  # modes
_VALUES |= {"lr": 0.5, "beta1": 0.9, "beta2": 0.99, "eps": 0.25}  # of optimizers
_LISTS = {"state_steps": (TensorSpec.dense((), "float32"),), "max_exp_avg_sqs": ()}
_BY_TYPE: dict[str, Any] = {"number": 2, "float": 0.5, "int": 1, "bool": False, "ScalarType": "float32"}
# Values that the kernels insist on, or that mean something only there.
NEAR = {"p": 0.5, "std": 1.0, "mean": 0.0, "state_steps": 1.0, "exp_avg_sqs": 1.0, "state_sums": 1.0}
NEAR_BY_FAMILY = {"binary_cross_entropy": {"input": 0.5, "target": 0.5}, "bernoulli": {"input": 0.5}}


def completed(form: Signature, given: Args, rows: int, make: Make) -> Args:
    """With a value for each argument that has no default."""
    args, x = Args(), make(rows, WIDTH)
    for name, kind in form.types.items():
        base = kind.removeprefix("Optional[").removesuffix("]") if kind.startswith("Optional") else kind
        if name in given:
            args[name] = given[name]
        elif name in form.outs:
            continue
        elif base == "Tensor" and (name not in form.defaults or name in ("min", "max")):
            args[name] = _tensor(form, name, x)
        elif kind == "List[Tensor]":
            args[name] = _LISTS.get(name, (x,))
        elif kind == "List[number]":
            args[name] = (2,)
        elif base != "Tensor" and name in _VALUES and form.defaults.get(name) is None:
            args[name] = _VALUES[name]
        elif name not in form.defaults:
            args[name] = _BY_TYPE[base]
    return args


def _tensor(form: Signature, name: str, x: TensorSpec) -> TensorSpec:
    operator = family(form.op)
    if name in ("mask", "condition"):
        return TensorSpec(x.shape, x.strides, "uint8" if operator == "_masked_scale" else "bool")
    if name == "value" or operator in safe.ON_LISTS:  # one number for all elements
        return TensorSpec.dense((1,) * (name == "scalars"), "float32" if name == "lr" else x.dtype)
    return x


def variants(form: Signature) -> list[Variant]:
    name = family(form.op)
    if name in safe.REDUCTIONS and "other" not in form.types:
        return _reductions(form)
    if name in safe.INDEXING:
        return _bags() if "offsets" in form.types else _indexing(form)
    if name in safe.OTHERS:
        return _others(name)
    found = [Variant("", lambda rows, make: Args(reduction=0))]
    if "reduction" in form.types and "grad_output" not in form.types:
        found.append(Variant("mean", lambda rows, make: Args(reduction=1), periodic=False))
    if name == "copy":
        found.append(Variant("cast", lambda rows, make: Args(src=make(rows, WIDTH, dtype="float32"))))
    return found


def _reductions(form: Signature) -> list[Variant]:
    def along(dim: int) -> Any:
        return (dim,) if "List" in form.types["dim"] else dim

    if "dim" not in form.types:
        return [Variant("", lambda rows, make: Args(), periodic=False)]
    return [
        Variant("rows", lambda rows, make: Args(dim=along(1))),
        Variant("pairs", lambda rows, make: Args(input=make(2, rows * WIDTH // 2), dim=along(0))),
        Variant("all", lambda rows, make: Args(input=make(rows * WIDTH), dim=along(0)), periodic=False),
    ]


def _indices(*shape: int) -> TensorSpec:
    return TensorSpec.dense(shape, "int64")


def _indexing(form: Signature) -> list[Variant]:
    """Many indices along the rows, and a few that reach anywhere in a large table."""
    name = family(form.op)
    reduce = {"reduce": "add" if name == "scatter" else "amax"}

    def call(index: TensorSpec, values: TensorSpec, dim: int, **more: Any) -> Args:
        given = dict.fromkeys(("src", "source", "values"), values)
        return Args(given, dim=dim, index=index, indices=(*[None] * dim, index), **reduce, **more)

    def along_rows(rows: int, make: Make, **more: Any) -> Args:
        whole = name in _BY_ELEMENTS
        return call(_indices(rows, WIDTH) if whole else _indices(WIDTH), make(rows, WIDTH), 1, **more)

    def far(rows: int, make: Make, **more: Any) -> Args:
        count = min(_FEW, rows)
        if name in ("take", "put"):
            return call(_indices(count), make(count), 0, **more)
        whole = name in _BY_ELEMENTS
        return call(_indices(count, WIDTH) if whole else _indices(count), make(count, WIDTH), 0, **more)

    def many(rows: int, make: Make) -> Args:
        shape = (rows, WIDTH) if name in ("gather", "take") else (rows,)
        return call(_indices(*shape), make(1), 0, input=make(7, WIDTH))

    found = [Variant("far", far, periodic=False)]
    found += [Variant("rows", along_rows)] * (name not in ("take", "put"))
    found += [Variant("many", many)] * (name in ("gather", "take", "index", "index_select"))
    if "accumulate" in form.types:
        found.append(Variant("far, added", partial(far, accumulate=True), periodic=False))
    if name == "_index_put_impl":
        found.append(Variant("rows, added", partial(along_rows, accumulate=True)))
    return found


def _bags() -> list[Variant]:
    def bags(table: TensorSpec, count: int, mode: int) -> Args:
        return Args(weight=table, indices=_indices(2 * count), offsets=_indices(count), mode=mode)

    return [
        Variant("far", lambda rows, make: bags(make(rows, WIDTH), min(_FEW, rows), 0), False),
        Variant("far, maxima", lambda rows, make: bags(make(rows, WIDTH), min(_FEW, rows), 2), False),
        Variant("many", lambda rows, make: bags(make(7, WIDTH), rows, 0), False),
    ]


def _others(name: str) -> list[Variant]:
    window = {"kernel_size": (1, 2), "dilation": (1, 1), "padding": (0, 0), "stride": (1, 2)}

    def along(dim: int, rows: int, make: Make) -> Args:
        half = make(rows, WIDTH // 2) if dim else make(rows // 2, WIDTH)
        pad = (1, 2) if dim else (1, 2, 3, 1)
        return Args(tensors=(half, half), grad_output=half, dim=dim, dims=(dim,), shifts=(3,), pad=pad)

    if name == "im2col":
        return [Variant("", lambda rows, make: Args(window, input=make(1, rows, 20, WIDTH // 20)))]
    if name == "col2im":
        columns = Args(window, output_size=(20, WIDTH // 20))
        return [Variant("", lambda rows, make: columns.but(input=make(1, 2 * rows, WIDTH // 2)))]
    if name == "masked_scatter":
        return [
            Variant("", lambda rows, make: Args(source=TensorSpec.dense((rows, WIDTH), make(1).dtype)), False)
        ]
    if name == "repeat_interleave":  # each is repeated five times on average
        return [Variant("", lambda rows, make: Args(repeats=make(rows * WIDTH // 5, dtype="int32")), False)]
    return [Variant("rows", partial(along, 1)), Variant("columns", partial(along, 0), periodic=False)]
