"""The operators whose kernels are right at any size, but where one of their own rules says otherwise.

``repro hunt --sweep`` runs every form of each past 2^31 and 2^32 elements and bytes. That is the only way
onto this list: an operator that a new torch adds is not on it.
"""

from __future__ import annotations

import torch

from repro.oracle.definitions.others import ELEMENTWISE
from repro.records.calls import family
from repro.system.loaded import release


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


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
    name = family(overload)
    return name in FAMILIES and (name not in ON_LISTS or release(torch.__version__) >= (2, 11))
