"""Operators with no definition: the slabs on which each is its own reference, or why it is unchecked."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.oracle import effects
from repro.oracle.table import Reference, describe
from repro.records import Call, Cut, signature
from repro.records.calls import family
from repro.records.cut import all_but, trailing

# The elementwise operators. torch's own pointwise tag is missing from many of them.
_NAMES = (
    "__ilshift__ __irshift__ __lshift__ __rshift__ _masked_scale _prelu_kernel _prelu_kernel_backward abs "
    "acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bernoulli binary_cross_entropy "
    "binary_cross_entropy_backward bitwise_and bitwise_left_shift bitwise_not bitwise_or "
    "bitwise_right_shift bitwise_xor cauchy ceil clamp clamp_max clamp_min complex conj_physical copy "
    "copysign cos cosh digamma div elu elu_backward eq erf erfc erfinv exp exp2 expm1 exponential fill "
    "floor floor_divide fmax fmin fmod frac frexp gcd ge gelu gelu_backward geometric gt hardshrink "
    "hardshrink_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh "
    "hardtanh_backward heaviside huber_loss huber_loss_backward hypot i0 igamma igammac isnan isneginf "
    "isposinf lcm le leaky_relu leaky_relu_backward lerp lgamma log log10 log1p log2 log_normal "
    "log_sigmoid_backward log_sigmoid_forward logaddexp logaddexp2 logical_and logical_not logical_or "
    "logical_xor logit logit_backward lt masked_fill maximum minimum mish mish_backward mse_loss "
    "mse_loss_backward mul mvlgamma nan_to_num native_dropout native_dropout_backward ne neg nextafter "
    "normal polar polygamma pow random reciprocal relu remainder round rsqrt rsub sgn sigmoid "
    "sigmoid_backward sign signbit silu silu_backward sin sinc sinh smooth_l1_loss "
    "smooth_l1_loss_backward softplus softplus_backward softshrink softshrink_backward special_airy_ai "
    "special_bessel_j0 special_bessel_j1 special_bessel_y0 special_bessel_y1 "
    "special_chebyshev_polynomial_t special_chebyshev_polynomial_u special_chebyshev_polynomial_v "
    "special_chebyshev_polynomial_w special_entr special_erfcx special_hermite_polynomial_h "
    "special_hermite_polynomial_he special_i0e special_i1 special_i1e special_laguerre_polynomial_l "
    "special_legendre_polynomial_p special_log_ndtr special_modified_bessel_i0 special_modified_bessel_i1 "
    "special_modified_bessel_k0 special_modified_bessel_k1 special_ndtri "
    "special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1 "
    "special_shifted_chebyshev_polynomial_t special_shifted_chebyshev_polynomial_u "
    "special_shifted_chebyshev_polynomial_v special_shifted_chebyshev_polynomial_w "
    "special_spherical_bessel_j0 special_xlog1py special_zeta sqrt sub tan tanh tanh_backward threshold "
    "threshold_backward trunc uniform where xlogy zero"
)
ELEMENTWISE = frozenset(_NAMES.split())
_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy")
_MEAN = 1  # torch's number for that reduction of a loss
# These two say how the operators' names start.
_NOT_UNIQUE = ("linalg_", "_linalg_", "geqrf", "_unique", "_to_sparse", "hash_tensor")
_ITEM_BY_ITEM = ("_foreach_", "_fused_adam", "_fused_adagrad", "_fused_sgd")
_ITEM_REDUCTIONS = {"_foreach_norm": "aten.linalg_vector_norm", "_foreach_max": "aten.max"}


@functools.cache
def is_elementwise(op: str) -> bool:
    return family(op) in ELEMENTWISE or torch.Tag.pointwise in signature.of(op).operator.tags


def items(call: Call) -> list[Call]:
    """For an operator that does the same to each item of its lists, as an optimizer does: a call for each."""
    if not call.family.startswith(_ITEM_BY_ITEM) or not isinstance(call.args.get("input"), list | tuple):
        return []
    lists = {name: x for name, x in call.args.items() if isinstance(x, list | tuple) or name == "scalars"}
    count = len(call.args.input)
    calls = [call.but(**{name: x[i : i + 1] for name, x in lists.items()}) for i in range(count)]
    if reduction := _ITEM_REDUCTIONS.get(call.family):
        return [Call(reduction, each.args.but(input=each.args.input[0])) for each in calls]
    return calls


def _cut(call: Call) -> Cut | None:
    args, rank = call.args, max((x.dim() for x in signature.tensors_of(call.args)), default=0)
    if is_elementwise(call.op):
        result: Sequence[Hashable] = [] if call.family in _LOSSES and args.reduction else range(rank)
        operands: dict[str, Any] = {key: trailing(x, rank) for key, x in args.items() if torch.is_tensor(x)}
        count = len(signature.of(call.op).schema.returns)
        return Cut(*[result] * count, averaged=args.get("reduction") == _MEAN, **operands)
    if call.family.startswith(_ITEM_BY_ITEM) and call.family != "_foreach_powsum":
        firsts = {key: x[0] for key, x in args.items() if isinstance(x, list | tuple) and x}
        lists = {key: [trailing(x, rank)] for key, x in firsts.items() if torch.is_tensor(x)}
        count = len([key for key in effects.updated(call) if key in lists]) or 1
        return Cut(*[range(rank)] * count, **lists)
    return None


def _slice_by_slice(call: Call) -> Cut:
    """For an operator that works along ``dim``."""
    dim = call.args.dim
    labels = all_but(dim if isinstance(dim, list | tuple) else [dim], call.args.input.dim())
    return Cut(labels, **{name: labels for name, x in call.args.items() if isinstance(x, Tensor)})


def _unchecked(call: Call) -> str | None:
    return "it has more than one right result" if call.family.startswith(_NOT_UNIQUE) else None


def _infinite_norm(call: Call) -> str | None:
    return "it depends on how its forward pass was rounded" if call.args.p == float("inf") else None


def _half_bins(call: Call) -> str | None:
    return "it rounds the edges of its bins to half precision" if call.args.input.itemsize == 2 else None


def by_itself(call: Call) -> Any:
    """The operator's results, with no argument changed. A gradient scaler's tensors must stay in float32."""
    narrow = ("grad_scale", "found_inf", "inv_scale", *["input"] * (call.family == "_amp_update_scale"))
    call = call.but(**{name: x.float() for name, x in call.args.items() if name in narrow and x is not None})
    own = signature.of(call.op)
    return own.functional(call.args) if own.functional else effects.outputs(call, own(call.args))


ANY = Reference(cut=_cut, unchecked=_unchecked)
OPAQUE = Reference(unchecked=lambda _: "it is opaque: repro.register gives such an operator a reference")

describe("glu", "glu_backward", "_fft_c2c", "_fft_c2r", "_fft_r2c", cut=_slice_by_slice)
describe("linalg_solve_triangular", "triangular_solve", "linalg_lu_solve", roundings=8)
describe("linalg_cross")
describe("im2col", roundings=0)
describe("histc", unchecked=_half_bins)
describe("_cdist_backward", "_pdist_backward", unchecked=_infinite_norm)
# Their second result is scratch memory.
describe("log_sigmoid_forward", "_ctc_loss", cut=_cut, comparable=lambda call, outputs: outputs[:1])
