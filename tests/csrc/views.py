"""Random tensors in the layouts that the memory-bound kernels must take, and how their results are judged."""

import torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
GAP = 251  # in the memory around a result


def empty(shape, dtype, device, layout):
    """A tensor in that layout, and the storage around it, which is filled with GAP."""
    rank = len(shape)
    order = [0, *range(2, rank), 1] if layout.startswith("last") and rank > 2 else list(range(rank))
    if layout == "reversed":
        order.reverse()
    strides, size = [0] * rank, 2 if layout == "strided" else 1
    for dim in reversed(order):
        strides[dim] = size
        size *= shape[dim] + (3 if layout.endswith("sliced") and dim == order[-1] else 0)
    offset = 17 if layout.endswith("offset") else 16
    store = torch.full([size + 40], GAP, dtype=dtype, device=device)
    return store.as_strided(shape, strides, offset), store


def any_layout(rng, usual=None):
    """Mostly `usual`, or one of the two dense layouts."""
    if rng.random() < 0.75:
        return usual or rng.choice(["first", "last"])
    return rng.choice(
        ["first", "last", "offset", "sliced", "last-offset", "last-sliced", "strided", "reversed"]
    )


def randn(shape, dtype, device, layout):
    """Normal values, with NaN around and between them."""
    tensor, store = empty(shape, dtype, device, layout)
    store.fill_(torch.nan)
    return tensor.copy_(torch.randn(shape))


def exact(tensor):
    return None if tensor is None else tensor.detach().to("cpu", torch.float64, copy=True).contiguous()


def assert_rounded(result, expected, note, slack=30):
    """Equal to float64's result but for one rounding, and `slack` roundings of a float32 or float64 sum."""
    eps = torch.finfo(result.dtype).eps
    scale = 1 + expected.abs().max().item() if expected.numel() else 1
    atol = slack * scale * min(eps, torch.finfo(torch.float32).eps)
    torch.testing.assert_close(
        exact(result), expected, rtol=eps, atol=atol, msg=lambda text: f"{note}\n{text}"
    )


def assert_nothing_around(result, store):
    result.fill_(GAP)
    assert store.eq(GAP).all()
