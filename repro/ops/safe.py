"""The operators whose kernels are right at any size, but where one of their own rules says otherwise.

``repro hunt --sweep`` runs every form of each past 2^31 and 2^32 elements and bytes. That is the only way
onto this list: an operator that a new torch adds is not on it.
"""

from __future__ import annotations

import torch

from repro.oracle.interpreter import family
from repro.runtime import signature
from repro.system.loaded import release


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE = _names(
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
    "threshold_backward trunc uniform where xlogy zero "
)
ON_LISTS = _names(
    "_foreach_abs _foreach_acos _foreach_add _foreach_addcdiv _foreach_addcmul _foreach_asin "
    "_foreach_atan _foreach_ceil _foreach_clamp_max _foreach_clamp_min _foreach_copy _foreach_cos "
    "_foreach_cosh _foreach_div _foreach_erf _foreach_erfc _foreach_exp _foreach_expm1 _foreach_floor "
    "_foreach_frac _foreach_lerp _foreach_lgamma _foreach_log _foreach_log10 _foreach_log1p _foreach_log2 "
    "_foreach_maximum _foreach_minimum _foreach_mul _foreach_neg _foreach_pow _foreach_reciprocal "
    "_foreach_round _foreach_rsqrt _foreach_sigmoid _foreach_sign _foreach_sin _foreach_sinh "
    "_foreach_sqrt _foreach_sub _foreach_tan _foreach_tanh _foreach_trunc _foreach_zero _fused_adagrad "
    "_fused_adam _fused_adamw "
)
REDUCTIONS = _names(
    "all amax amin aminmax any argmax argmin count_nonzero linalg_vector_norm max mean min nansum norm "
    "prod std std_mean sum var var_mean "
)
INDEXING = _names(
    "_embedding_bag _embedding_bag_forward_only _index_put_impl gather index index_add index_copy "
    "index_fill index_reduce index_select put scatter scatter_add scatter_reduce take "
)
OTHERS = _names(
    "cat col2im constant_pad_nd flip glu glu_backward im2col masked_scatter repeat_interleave roll "
)
FAMILIES = ELEMENTWISE | ON_LISTS | REDUCTIONS | INDEXING | OTHERS


def is_safe(overload: str) -> bool:
    """Before torch 2.11, the kernels for lists had 32-bit sizes."""
    name = family(signature.of(overload).operator)
    return name in FAMILIES and (name not in ON_LISTS or release(torch.__version__) >= (2, 11))
