"""A simulated fault in torch's own kernels, below the guard."""

import contextlib
import warnings

import pytest
import torch

from repro.records import signature


@contextlib.contextmanager
def faulty(name, spoil):
    """``spoil(result, *args)`` changes the result of that aten operator on the CPU."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("planting a fault needs torch.library.get_kernel, from torch 2.9")
    original = torch.library.get_kernel(f"aten::{name}", "CPU")
    own = signature.of(f"aten::{name}")

    def kernel(keys, *args, **kwargs):
        positional, keywords = own.spread(own.bind(args, kwargs))  # makes tensors of numbers in their place
        result = original.call_boxed(keys, *positional, **keywords)
        spoil(result, *args)
        return result

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
    try:
        yield
    finally:
        library._destroy()


def wrong_past(elements):
    """The last output of a convolution is off by one, if its input is larger than that."""

    def spoil(result, input, *_):
        if input.numel() > elements:
            result.view(-1)[-1] += 1

    return spoil
