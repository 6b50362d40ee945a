"""A simulated fault of torch's own kernel: the flip of an expanded tensor stops after 2^16 bytes."""

import warnings

import torch


def flip(x, dims):
    y = x.clone(memory_format=torch.contiguous_format)
    for dim in dims:
        y = y.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1))
    if 0 in x.stride():
        y.view(-1)[2**16 // y.itemsize :] = 0
    return y


library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # that a kernel is replaced
    library.impl("flip", flip, "CPU")
