"""torch's own samples of its operators, on pending tensors. No operator may miss a pending value."""

import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests import opinfo
from tests.fusion.conftest import fusing, is_pending

pytestmark = pytest.mark.native
SHARES = 4


def results(function, sample, pending):
    def through_a_chain(x):
        is_plain = x.layout == torch.strided and x.is_floating_point()
        y = x.detach().clone().neg().neg() if is_plain else x.detach().clone()
        pending.append(is_pending(y))
        return y

    args, kwargs = tree_map_only(torch.Tensor, through_a_chain, ((sample.input, *sample.args), sample.kwargs))
    torch.manual_seed(0)
    try:
        return [x for x in tree_leaves((function(*args, **kwargs), args)) if torch.is_tensor(x)]
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None


@pytest.mark.parametrize("share", range(SHARES if opinfo.EVERYTHING else 1))
def test_an_operator_gives_what_it_gives_on_plain_tensors(device, share):
    pending = []
    for info in (
        each for each in opinfo.infos()[share::SHARES] if torch.float32 in each.supported_dtypes(device)
    ):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            samples = list(info.sample_inputs(device, torch.float32))
            chosen = samples if opinfo.EVERYTHING else samples[len(samples) // 2 :][:1]
            for function, sample in (
                (f, x) for f in filter(None, [info.op, info.inplace_variant]) for x in chosen
            ):
                expected = results(function, sample, [])
                with fusing(device):
                    got = results(function, sample, pending)
                torch.testing.assert_close(
                    got, expected, rtol=1e-2, atol=1e-3, equal_nan=True, msg=info.full_name
                )
    assert sum(pending) > 50
