"""torch's own samples, through every split and every native layer. They must agree with torch."""

import contextlib
import math
import random

import pytest
import torch
from torch.utils._pytree import tree_leaves

from repro.records import Call, signature
from repro.runtime import native
from repro.runtime.operation import by_overload
from repro.runtime.planner import describe
from tests import opinfo
from tests.ops.agreement import disagreement

SHARES = 8
_SPECIAL = (math.inf, -math.inf, math.nan, -0.0, 0.0)
_SAVED = (
    "mean",
    "rstd",
    "save_mean",
    "save_invstd",
    "running_var",
    "logsumexp",
    "random_samples",
    "grid",
    "out",
)


def calls_of(info, device, most):
    """The calls of the table's operators that its samples make, also those that torch refuses."""
    samples = list(opinfo.samples(info, device, most))  # making them calls operators too
    with opinfo.Calls(by_overload) as calls:
        for sample in samples:
            opinfo.run(info, sample)
        with contextlib.suppress(RuntimeError):
            for error in info.error_inputs(device) if info.error_inputs_func else ():
                with contextlib.suppress(Exception):
                    opinfo.run(info, error.sample_input)
    return calls.found


def unusual(args, rng):
    """What the samples lack: infinities, NaN and signed zeros, or an expanded or channels-last tensor."""
    floats = [
        name for name, x in args.items() if torch.is_tensor(x) and x.is_floating_point() and x.numel() > 1
    ]
    names = [name for name in floats if name not in _SAVED and args[name].itemsize > 1]
    if not names:
        return args
    name, kind = rng.choice(names), rng.choice(["special", "special", "expanded", "layout"])
    x = args[name].contiguous().clone()
    if kind == "special":
        x.view(-1)[rng.sample(range(x.numel()), max(x.numel() // 50, 1))] = rng.choice(_SPECIAL)
    elif kind == "expanded":
        x = x.narrow(dim := rng.randrange(x.dim()), 0, 1).expand(x.shape)
    else:
        x = x.movedim(dim := min(1, x.dim() - 1), -1).contiguous().movedim(-1, dim)
    return args.but(**{name: x})


def disagreements(infos, device, most):
    backends = ["split", *["native"] * (not native.refusal(torch.device(device)))]
    found, compared, seen = [], 0, set()
    for info in infos:
        rng = random.Random(info.full_name)
        for overload, given in calls_of(info, device, most):
            call = describe(Call(signature.name_of(overload), given))
            if call in seen:
                continue
            seen.add(call)
            for args in (given, unusual(given, rng)):
                size = max((x.numel() for x in tree_leaves(dict(args)) if torch.is_tensor(x)), default=0)
                for backend in backends:
                    limit = max(size * rng.choice([1, 1, 3]), 64) if backend == "split" else 2**31
                    problem = disagreement(overload, args, backend, limit)
                    compared += problem is not None
                    if problem:
                        how = f"{backend} at {limit}" + ", unusual" * (args is not given)
                        found.append(f"{describe(Call(call.op, args))}: {how}: {problem}")
    return found, compared


@pytest.mark.parametrize("share", opinfo.in_shares(SHARES), ids=range(SHARES))
def test_our_backends_agree_with_torch_on_its_samples(share, device):
    found, compared = disagreements(share(), device, most=1)
    assert not found and compared > 10
