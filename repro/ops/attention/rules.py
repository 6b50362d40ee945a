"""The attention calls that torch's kernels get wrong, most of them for a limit that no tensor shows."""

from __future__ import annotations

import math
from typing import Any

from repro.records import Args, Call, Flags, TensorSpec
from repro.records.calls import family
from repro.runtime.rules import GRID, Rule, Window

FLASH, EFFICIENT, CUDNN = (f"_scaled_dot_product_{x}_attention" for x in ("flash", "efficient", "cudnn"))
CPU = f"{FLASH}_for_cpu"
_TORCH = "https://github.com/pytorch/pytorch/"


def kernel_of(op: str) -> str:
    """FLASH, EFFICIENT, CUDNN or CPU, for a forward or a backward operator."""
    return family(op).removesuffix("_backward")


def has_half_tile(name: str, mask: Any, keys: int) -> bool:
    """cuDNN's gradient with a mask scores the missing half of its last tile of keys as 0, not as -inf."""
    return kernel_of(name) == CUDNN and mask is not None and keys % 128 == 64


def padded_head(name: str, queries: int, depth: int) -> int:
    """The elements of one head in the workspace of flash attention's gradient."""
    padded_depth = depth + -depth % (32 if depth <= 128 else 64)
    return (queries + -queries % 128) * padded_depth if kernel_of(name) == FLASH else 0


def wants_mask_gradient(args: Args) -> bool:
    wanted = args.get("grad_input_mask")
    return bool(wanted and wanted[3] and args.get("attn_bias") is not None)


def _spec(x: Any) -> TensorSpec:
    return x if isinstance(x, TensorSpec) else TensorSpec.of(x)


def is_large(args: Args, limit: int) -> bool:
    """A broadcast mask counts for as much as it stores. With dropout, both passes must get one answer."""
    shared = ("query", "key", "value", "attn_mask", "attn_bias")
    names = shared if args.dropout_p else (*shared, "out", "grad_output")
    spans = [_spec(args[name]).span for name in names if args.get(name) is not None]
    return max(result_elements(args, gradients=not args.dropout_p), *spans) >= limit - 1


def result_elements(args: Args, gradients: bool = True) -> int:
    """The gradient of a shared key is computed for each query head."""
    (batch, heads, queries, depth), keys = args.query.shape, args.key.shape[2]
    scores = queries * keys if gradients and wants_mask_gradient(args) else 0
    return int(batch * heads * max(max(queries, keys) * max(depth, args.value.shape[3]), scores))


def _passes_grid(name: str, args: Args, limit: int) -> bool:
    return bool(max(args.query.shape[:2]) > GRID)


def _passes_workspace(name: str, args: Args, limit: int) -> bool:
    """Not in the forward pass: slabs of whole heads draw the random numbers that the whole call would."""
    batch, heads, queries, depth = args.query.shape
    return "logsumexp" in args and batch * heads * padded_head(name, queries, depth) >= limit


def _passes_random_offsets(name: str, args: Args, limit: int) -> bool:
    scores = math.prod(args.query.shape[:3]) * args.key.shape[2]
    return bool(kernel_of(name) == EFFICIENT and args.dropout_p and scores >= limit)


def _meets_half_tile(name: str, args: Args, limit: int) -> bool:
    """The workaround pads the keys, which changes what dropout drops, so then both passes need it."""
    affected = bool("logsumexp" in args or args.dropout_p)
    return affected and has_half_tile(name, args.get("attn_bias"), args.key.shape[2])


def _shares_keys_with_a_last_query(name: str, args: Args, limit: int) -> bool:
    """A block with one query left takes the heads for its queries, and loses its row of the mask."""
    queries, keys = args.query.shape[2], args.key.shape[2]
    shared = _spec(args.key).strides[1] == _spec(args.value).strides[1] == 0
    hides = (args.get("attn_bias") is not None and queries > 1) or (args.is_causal and keys > queries)
    inference = family(name) == EFFICIENT and not args.compute_log_sumexp
    return bool(inference and shared and queries % 32 == 1 and hides)


def _lacks_logsumexp(name: str, args: Args, limit: int) -> bool:
    return "logsumexp" in args and not math.prod(args.logsumexp.shape) and bool(math.prod(args.query.shape))


def needs_slabs(name: str, args: Args, limit: int) -> bool:
    """Whether the call is too large in some way. The other rules only change how a kernel is called."""
    limits = _passes_grid, _passes_workspace, _passes_random_offsets
    return is_large(args, limit) or any(passes(name, args, limit) for passes in limits)


def has_two_inner_dimensions(query: TensorSpec) -> bool:
    """As windows of one signal have."""
    return any(
        size > 1 and stride == 1 for size, stride in zip(query.shape[:-1], query.strides, strict=False)
    )


def _rule(name: str, reason: str, matches: Any, window: Window | None = None, url: str | None = None) -> Rule:
    def on_call(call: Call, _: Flags, limit: int) -> bool:
        return len(call.args.query.shape) == 4 and matches(call.op, call.args, limit)

    return Rule(name, reason, on_call, window, url)


RULES = (
    Rule(
        "attention-overlapping-query",
        "the CPU's attention is wrong for a query with a stride of 1 in two dimensions",
        lambda call, *_: call.args.query.shape[-1] > 1 and has_two_inner_dimensions(call.args.query),
        devices=("cpu",),
    ),
    _rule(
        "attention-grid",
        "attention launches one block for each batch and each head, and a grid holds 65,535",
        _passes_grid,
    ),
    _rule(
        "attention-half-tile",
        "with a mask and 128 n + 64 keys, cuDNN's gradient is NaN where all logits are below -88",
        _meets_half_tile,
        Window("torch", (2, 11), (3,)),
        f"{_TORCH}issues/196678",
    ),
    _rule(
        "attention-shared-keys",
        "with keys that are expanded over the heads and 32 n + 1 queries, the last query gets the wrong mask",
        _shares_keys_with_a_last_query,
        url=f"{_TORCH}issues/191937",
    ),
    _rule(
        "attention-mask-gradient",
        "where only the mask needs a gradient, the backward kernel reads a logsumexp that was never saved",
        _lacks_logsumexp,
        url=f"{_TORCH}issues/148476",
    ),
    _rule(
        "attention-dropout",
        "efficient attention numbers its random draws in 32 bits, so its two passes drop different scores",
        _passes_random_offsets,
        url=f"{_TORCH}pull/188015",
    ),
    _rule(
        "attention-workspace",
        "flash attention's gradient indexes a padded workspace of 2^31 elements or more in 32 bits",
        _passes_workspace,
        url="https://github.com/PriorLabs/TabPFN/pull/1184",
    ),
)
