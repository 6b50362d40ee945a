"""repro.group_norm, instance_norm, pad and interpolate."""

import functools

import pytest
import torch
import torch.nn.functional as F

import repro
from repro import ops
from tests.csrc.views import FLOATS

BACKENDS = [pytest.param("native", marks=pytest.mark.native), "split", "torch", "auto"]

# The function, the input's shape, how many vectors follow as weight and bias, and the other arguments.
CALLS = {
    "group": ("group_norm", (2, 6, 5, 7), 2, {"num_groups": 3}),
    "group-bare": ("group_norm", (3, 4), 0, {"num_groups": 1, "eps": 0.1}),
    "instance": ("instance_norm", (2, 3, 4, 3, 5), 2, {}),
    "instance-bare": ("instance_norm", (2, 3, 9), 0, {}),
    "constant": ("pad", (2, 3, 4, 5), 0, {"pad": (1, -2, 0, 3, 1, 0), "value": 1.5}),
    "replicate": ("pad", (2, 3, 3, 4, 5), 0, {"pad": (1, 1, -1, 2, 2, 0), "mode": "replicate"}),
    "reflect": ("pad", (2, 3, 4, 5), 0, {"pad": (2, 1, 3, 0), "mode": "reflect"}),
    "reflect-unbatched": ("pad", (3, 5), 0, {"pad": (4, 1), "mode": "reflect"}),
    "nearest": ("interpolate", (2, 3, 2, 4, 5), 0, {"scale_factor": (1, 2, 3)}),
    "exact": ("interpolate", (2, 3, 4, 5), 0, {"size": (8, 10), "mode": "nearest-exact"}),
    "linear": ("interpolate", (2, 3, 7), 0, {"size": 4, "mode": "linear", "align_corners": True}),
    "bilinear": ("interpolate", (2, 3, 4, 5), 0, {"scale_factor": 1.7, "mode": "bilinear"}),
    "trilinear": (
        "interpolate",
        (1, 2, 3, 4, 5),
        0,
        {"scale_factor": 1.5, "mode": "trilinear", "recompute_scale_factor": True},
    ),
}
ONE_OF_EACH = ["group", "instance", "replicate", "bilinear"]


def function(name, backend=None):
    which, _, _, options = CALLS[name]
    own = functools.partial(getattr(repro, which), backend=backend) if backend else getattr(F, which)
    return lambda x, *vectors: own(x, **dict(zip(("weight", "bias"), vectors, strict=False)), **options)


def operands(name, dtype=torch.float64, device="cpu", channels_last=False):
    torch.manual_seed(0)
    _, shape, vectors, _ = CALLS[name]
    x = torch.randn(shape)
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x
    return [each.to(device, dtype).requires_grad_() for each in (x, *torch.randn(vectors, shape[1]))]


def both_passes(compute, tensors):
    y = compute(*tensors)
    grad = (torch.arange(y.numel(), device=y.device) % 5 - 2).view(y.shape).to(y.dtype)
    return y, *torch.autograd.grad(y, tensors, grad)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CALLS)
def test_values_gradients_and_layout(device, name, backend):
    for dtype in FLOATS:
        for channels_last in (False, True):
            tensors = operands(name, dtype, device, channels_last)
            exact = both_passes(function(name), [x.detach().cpu().double().requires_grad_() for x in tensors])
            with ops.override(limit=256 if backend == "split" else 2**31):
                got = both_passes(function(name, backend), tensors)
            roundings = (2 if backend == "native" else 8) if dtype.itemsize == 2 else 64
            for mine, theirs in zip(got, exact, strict=True):
                assert mine.dtype == dtype
                gap = roundings * torch.finfo(dtype).eps * theirs.abs().max().item()
                torch.testing.assert_close(mine.cpu().double(), theirs, rtol=0, atol=gap)
            if device == "cpu" or backend != "native":
                assert got[0].stride() == function(name)(*tensors).stride()


@pytest.mark.parametrize("backend", BACKENDS[:2])
@pytest.mark.parametrize("use_input_stats", [True, False])
def test_running_statistics(device, backend, use_input_stats):
    tensors = operands("instance", torch.float32, device)
    ours = torch.rand(2, 3, device=device) + 0.5
    theirs, options = ours.clone(), {"use_input_stats": use_input_stats, "momentum": 0.3}
    got = both_passes(
        lambda x, *rest: repro.instance_norm(x, *ours, *rest, **options, backend=backend), tensors
    )
    expected = both_passes(lambda x, *rest: F.instance_norm(x, *theirs, *rest, **options), tensors)
    torch.testing.assert_close((got, ours), (expected, theirs), rtol=1e-4, atol=1e-4)


@pytest.mark.native
@pytest.mark.parametrize("name", [*ONE_OF_EACH, "constant"])
def test_gradients_of_any_order_and_torch_func(name):
    tensors, ours = operands(name), function(name, "native")
    assert torch.autograd.gradgradcheck(ours, tensors, fast_mode=True)

    def per_sample(compute):
        gradient = torch.func.grad(lambda *args: compute(*args).sin().sum(), tuple(range(len(tensors))))
        samples = torch.stack([tensors[0], tensors[0].cos()], 1)
        return torch.vmap(gradient, (1, *[None] * len(tensors[1:])))(samples, *tensors[1:])

    torch.testing.assert_close(per_sample(ours), per_sample(function(name)))


@pytest.mark.native
@pytest.mark.parametrize("name", CALLS)
def test_autocast_gives_torch_s_dtype(device, name):
    x, *vectors = operands(name, torch.float32, device)
    with torch.autocast(device, torch.bfloat16):
        got, expected = (
            both_passes(function(name, way), [x.bfloat16(), *vectors]) for way in ("native", None)
        )
    torch.testing.assert_close(got, expected, rtol=0.05, atol=0.1)


@pytest.mark.native
def test_operators_pass_opcheck_and_compile():
    x, weight, bias = operands("group", torch.float32, channels_last=True)
    own = torch.ops.repro
    torch.library.opcheck(own.norm, (x, weight, bias, None, None, 3, True, 1e-5, "native"))
    torch.library.opcheck(own.pad, (x, [1, 2, 2, 0], "reflect", 0.0, "native"))
    torch.library.opcheck(
        own.interpolate, (x, "upsample_bilinear2d", False, [5, 7], [6, 9], False, [0.0] * 2, "native")
    )

    def chain(x, weight, bias):
        x = repro.interpolate(repro.group_norm(x, 3, weight, bias), scale_factor=1.5, backend="native")
        return repro.instance_norm(repro.pad(x, (1, 2, 0, 1), "replicate"), weight=weight, backend="native")

    compiled = torch.compile(chain, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(*(both_passes(each, [x, weight, bias]) for each in (compiled, chain)))


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_explain_and_verify(name):
    which, _, _, options = CALLS[name]
    own, x = getattr(repro, which), operands(name, torch.float32)[0].detach()
    assert repro.explain(own, x, **options).backend == "torch"
    y = own(x, **options)
    assert repro.verify(own, y, x, **options, backend="native").ok
    y.view(-1)[3] += 1
    assert repro.verify(own, y, x, **options).wrong == 1


@pytest.mark.parametrize("backend", ["auto", "split"])
def test_modes_with_no_native_kernel_go_to_torch(backend):
    x = operands("bilinear")[0]
    calls = [("pad", {"pad": (1, 2, 2, 0), "mode": "circular"}), ("interpolate", {"size": 3, "mode": "area"})]
    calls += [("interpolate", {"size": 6, "mode": "bicubic", "antialias": each}) for each in (False, True)]
    for name, options in calls:
        with ops.override(limit=200):
            got = both_passes(functools.partial(getattr(repro, name), **options, backend=backend), [x])
        torch.testing.assert_close(got, both_passes(functools.partial(getattr(F, name), **options), [x]))
        with pytest.raises(ValueError, match="backend='auto' sends"):
            getattr(repro, name)(x, **options, backend="native")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["group", "constant", "reflect", "bilinear"])
def test_an_empty_batch(name, backend):
    x, *vectors = operands(name)
    got, expected = (both_passes(function(name, way), [x[:0], *vectors])[:2] for way in (backend, None))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("group_norm", {"num_groups": 3}, "divisor of the 4 channels"),
        ("group_norm", {"num_groups": 2, "weight": torch.ones(3)}, r"weight is \(3,\)"),
        ("group_norm", {"num_groups": 2, "bias": torch.ones(4).double()}, "bias is torch.float64"),
        ("instance_norm", {"use_input_stats": False}, "expected both running_mean"),
        ("pad", {"pad": (1, 2, 3)}, "pairs"),
        ("pad", {"pad": (5, 0), "mode": "reflect"}, "shorter than its dimension"),
        ("pad", {"pad": (-3, -3)}, "no more than there is"),
        ("pad", {"pad": (1, 1), "mode": "edge"}, "mode is 'edge'"),
        ("interpolate", {}, "exactly one of size"),
        ("interpolate", {"size": (2, 2)}, "one number or 1"),
        ("interpolate", {"scale_factor": 0.1}, "not empty"),
        ("interpolate", {"size": 2, "align_corners": True}, "expected None"),
    ],
)
def test_bad_arguments_are_named(name, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        getattr(repro, name)(torch.ones(2, 4, 5), **options, backend="native")
