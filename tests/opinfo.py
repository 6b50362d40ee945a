"""torch's own samples of its operators, as lists of the aten calls that they make, forward and backward."""

import contextlib
import functools
import itertools
import os
import warnings
import zlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from repro.records import signature
from tests.marks import slow

# With this variable the tests take every sample in every dtype, which needs an hour of one core.
EVERYTHING = bool(os.environ.get("REPRO_ALL_OPINFO"))
# These draw inside the call, allocate without writing, or are not made of dense tensors.
_NO_VALUES = ("empty", "new_empty", "sparse", "to_sparse", "jiterator", "resize", "as_strided")


@functools.cache
def infos():
    pytest.importorskip("expecttest", reason="torch's samples import expecttest")
    state = torch.get_rng_state()
    # On import it forbids setting torch.backends' flags, which other tests do.
    with torch.backends.__allow_nonbracketed_mutation(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal import common_utils
        from torch.testing._internal.common_methods_invocations import op_db
    # For each operator it searches the stack for a unittest.TestCase, which takes longer than the samples do.
    common_utils.extract_test_fn = lambda: None
    torch.set_rng_state(state)
    return [each for each in op_db if not each.name.startswith(_NO_VALUES)]


def samples(info, device, most):
    """A seeded choice of ``most`` samples, in one or two dtypes."""
    dtypes = sorted(info.supported_dtypes(device), key=str)
    turn = zlib.crc32(info.full_name.encode()) + int(os.environ.get("REPRO_OPINFO_SEED", 0))
    if not EVERYTHING:
        floats = [each for each in dtypes if each.is_floating_point] or dtypes
        dtypes = dict.fromkeys(each[turn % len(each)] for each in (floats, dtypes)[: min(most, 2)] if each)
    for dtype in dtypes:
        gradients = info.supports_autograd and dtype in info.supported_backward_dtypes(device)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                found = list(info.sample_inputs(device, dtype, requires_grad=gradients))
            except RuntimeError:  # torch cannot make them in this dtype
                continue
        if not EVERYTHING and found:
            found = [
                found[(turn + at * len(found) // most) % len(found)] for at in range(min(most, len(found)))
            ]
        yield from found


def run(info, sample):
    """Both passes. A sample that torch refuses gives nothing."""
    with contextlib.suppress(RuntimeError, NotImplementedError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        results = tree_leaves(info(sample.input, *sample.args, **sample.kwargs))
        results = [x for x in results if torch.is_tensor(x) and x.requires_grad and x.layout == torch.strided]
        given = tree_leaves((sample.input, sample.args, sample.kwargs))
        leaves = [x for x in given if torch.is_tensor(x) and x.requires_grad]
        if results and leaves:
            torch.autograd.grad(results, leaves, [_gradient_for(x) for x in results], allow_unused=True)


def _gradient_for(x):
    values = (torch.arange(x.numel(), device=x.device) * 7 % 11 - 4) / 4
    return values.view(x.shape).to(x.dtype)


def copied(values):
    """With the same strides and offsets."""

    def copy(x):
        stored = torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage().clone())
        view = stored.as_strided(x.shape, x.stride(), x.storage_offset())
        view = view.conj() if x.is_conj() else view
        return torch._neg_view(view) if x.is_neg() else view

    return tree_map_only(torch.Tensor, copy, values)


class Calls(TorchDispatchMode):
    """Notes the calls of these operators, with copies of their arguments."""

    def __init__(self, overloads):
        super().__init__()
        self._overloads, self.found = overloads, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        dense = all(x.layout == torch.strided and not x._is_zerotensor() for x in tensors)
        if func.name() in self._overloads and dense:
            self.found.append((func.name(), signature.of(func.name()).bind(*copied((args, kwargs)))))
        return func(*args, **kwargs)


def in_shares(count):
    """For ``parametrize``, so that the samples are spread over workers without being imported to collect.

    Every second share is marked slow, unless all samples are asked for.
    """
    shares = [functools.partial(_share, at, count) for at in range(count)]
    return [slow(each) if at % 2 and not EVERYTHING else each for at, each in enumerate(shares)]


def _share(at, count):
    return itertools.islice(infos(), at, None, count)
