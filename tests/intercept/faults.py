"""A simulated fault in torch's own kernels, below the guard."""

import contextlib
import warnings

import pytest
import torch

from repro.intercept import dispatcher


@contextlib.contextmanager
def faulty(name, spoil):
    """``spoil(result, *args)`` changes the result of that aten operator on the CPU."""
    if not hasattr(torch.library, "get_kernel"):
        pytest.skip("planting a fault needs torch.library.get_kernel, from torch 2.9")
    if (
        dispatcher._library is not None
    ):  # idle hooks, kept for another thread's sake, would lie under the fault
        dispatcher._library._destroy()
        dispatcher._library = None
    original = torch.library.get_kernel(f"aten::{name}", "CPU")

    def kernel(keys, *args):
        result = original.call_boxed(keys, *args)
        spoil(result, *args)
        return result

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, kernel, "CPU", with_keyset=True, allow_override=True)
    try:
        yield
    finally:
        if dispatcher._library is not None:
            dispatcher._library._destroy()
            dispatcher._library = None
        library._destroy()


def wrong_past(elements):
    """The last output of a convolution is off by one, if its input is larger than that."""

    def spoil(result, input, *_):
        if input.numel() > elements:
            result.view(-1)[-1] += 1

    return spoil
