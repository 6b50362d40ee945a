"""Resampling, padding, pooling, norms, softmax and losses: every split against float64."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import repro
from repro import ops
from repro.runtime import planner
from repro.runtime.native import Fit
from repro.system.loaded import Stack

GPU = Stack(torch="2.11.0", cudnn="9.19.0", gpu="a pretend H100", capability=(9, 0))
SEEDS = 18


def _shape(rng, rank):
    return [
        rng.randint(1, 2),
        rng.randint(1, 4),
        *(rng.randint(4, (60, 24, 11)[rank - 1]) for _ in range(rank)),
    ]


def interpolate(rng):
    rank = rng.randint(1, 3)
    mode = rng.choice(["nearest", "nearest-exact", *2 * [["linear", "bilinear", "trilinear"][rank - 1]]])
    mode, shape = "bicubic" if rank == 2 and rng.random() < 0.3 else mode, _shape(rng, rank)
    options = {
        "mode": mode,
        "scale_factor": [rng.choice([2, 2, 0.5, 1.5, 1, 0.75, 3, 1.3]) for _ in range(rank)],
    }
    if rng.random() < 0.4:
        options = {
            "mode": mode,
            "size": [rng.choice([n, 2 * n, n // 2, rng.randint(1, 19)]) for n in shape[2:]],
        }
    if "nearest" not in mode:
        options |= {"align_corners": rng.random() < 0.3, "antialias": rank == 2 and rng.random() < 0.4}
    elif "size" in options or set(options["scale_factor"]) & {1.5, 0.75, 3, 1.3}:
        # torch's CPU kernels break a tie by dtype and layout, so these would have two right results.
        options = {"mode": mode, "scale_factor": [rng.choice([0.25, 0.5, 1, 2, 4]) for _ in range(rank)]}
    return shape, lambda x: F.interpolate(x, **options), options


def pad(rng):
    rank = rng.randint(1, 3)
    options = {
        "pad": [rng.randint(-1, 3) for _ in range(2 * rank)],
        "mode": rng.choice(["reflect", "replicate"]),
    }
    return _shape(rng, rank)[rng.random() < 0.2 :], lambda x: F.pad(x, **options), options


def pool(rng):
    rank, kind = rng.randint(1, 3), rng.choice(["max", "avg"])
    size = [rng.randint(1, 3) for _ in range(rank)]
    options = {
        "kernel_size": size,
        "stride": [rng.randint(1, 3) for _ in size],
        "ceil_mode": rng.random() < 0.5,
    }
    options["padding"] = [rng.randint(0, n // 2) for n in size]
    if kind == "max":
        options |= {"dilation": [rng.randint(1, 1 + (n < 3)) for n in size], "return_indices": True}
    else:
        options["count_include_pad"] = rng.random() < 0.5
        options |= {"divisor_override": 5} if rank > 1 and rng.random() < 0.2 else {}
    shape = _shape(rng, rank)[rng.random() < 0.2 :]
    return shape, lambda x: getattr(F, f"{kind}_pool{rank}d")(x, **options), options


def adaptive_pool(rng):
    rank, kind = rng.randint(1, 3), rng.choice(["max", "avg"])
    shape = _shape(rng, rank)
    options = {"output_size": [rng.choice([2, n // 2, n, rng.randint(2, 13)]) for n in shape[2:]]}
    options |= {"return_indices": True} if kind == "max" else {}
    return shape, lambda x: getattr(F, f"adaptive_{kind}_pool{rank}d")(x, **options), options


def unpool(rng):
    shape = [2, rng.randint(30, 40), 4, 5]

    def layer(x):
        samples = torch.linspace(0, 0.9, 4 * shape[1]).view(2, -1, 2).to(x)
        pooled = F.fractional_max_pool2d(x, 2, (2, 2), return_indices=True, _random_samples=samples)
        return F.max_unpool2d(*pooled, 2, output_size=(4, 5))

    return shape, layer, {}


def softmax(rng):
    shape = rng.choice([_shape(rng, 2), _shape(rng, 3), [2, 900], [700]])
    function, dim = rng.choice([F.softmax, F.log_softmax]), rng.randrange(-len(shape), len(shape))
    return shape, lambda x: function(x, dim), dim


def layer_norm(rng):
    shape = rng.choice([_shape(rng, 2), [3, 2, 400]])
    row = shape[-rng.randint(1, 3) :]
    count = rng.randint(0, 2)
    return shape, lambda x, *rest: F.layer_norm(x, row, *rest), row, *[row] * count


def group_norm(rng):
    shape, groups = [2, 6, rng.randint(9, 12), 15], rng.choice([1, 2, 3])
    return shape, lambda x, *rest: F.group_norm(x, groups, *rest), groups, *[[6]] * rng.choice([0, 2])


def batch_norm(rng):
    training, instance = rng.random() < 0.7, rng.random() < 0.3

    def layer(x, *rest):
        mean, var = x.new_full([3], 0.3), x.new_full([3], 1.7)
        function = F.instance_norm if instance else F.batch_norm
        return function(x, mean, var, *(rest or [None, None]), training, 0.2), mean, var

    return [2, 3, rng.randint(17, 20), 16], layer, (training, instance), *[[3]] * rng.choice([0, 2])


def cross_entropy(rng):
    shape = rng.choice([_shape(rng, 1), _shape(rng, 3), [50, 9], [2, 700], [600]])
    classes = shape[len(shape) > 1]
    target = torch.randint(classes, shape[:1] + shape[2:] if len(shape) > 1 else [])
    options = {"reduction": rng.choice(["mean", "sum", "none"]), "ignore_index": rng.choice([-100, 1])}
    options["label_smoothing"] = rng.choice([0, 0, 0.1])
    weight = rng.choice([None, torch.rand(classes, dtype=torch.float64) + 0.5])

    def layer(x):
        return F.cross_entropy(x, target.to(x.device), weight if weight is None else weight.to(x), **options)

    return shape, layer, options


LAYERS = [
    interpolate,
    pad,
    pool,
    adaptive_pool,
    unpool,
    softmax,
    layer_norm,
    group_norm,
    batch_norm,
    cross_entropy,
]


def _tensors(rng, shapes, device):
    x, *rest = (torch.randn(shape, dtype=torch.float64, device=device) for shape in shapes)
    if x.dim() > 3 and rng.random() < 0.5:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    elif rng.random() < 0.3:
        x = torch.stack([x, x], -1)[..., 0]
    return x, *rest


def _both_ways(layer, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    results = tree_leaves(layer(*leaves))
    grad = torch.arange(results[0].numel()).cos().to(results[0]).view(results[0].shape)
    return [*results, *torch.autograd.grad(results[0], leaves, grad)]


def _compare(draw, seeds, device, limits):
    split = 0
    for seed in seeds:
        rng = random.Random(seed)
        torch.manual_seed(seed)
        shape, layer, about, *others = draw(rng)
        tensors = _tensors(rng, [shape, *others], device)
        expected = _both_ways(layer, [x.cpu() for x in tensors])
        with ops.override(limit=rng.choice(limits), stack=GPU), repro.guard() as guard:
            found = _both_ways(layer, tensors)
        split += bool(guard.reroutes)
        for mine, right, own in zip(found, expected, _both_ways(layer, tensors), strict=True):
            assert mine.shape == right.shape and mine.dtype == right.dtype, (seed, shape, about)
            assert torch.allclose(mine.cpu(), right, 1e-9, 1e-9, equal_nan=True), (seed, shape, about)
            steps = [
                [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
                for x in (mine, own)
            ]
            assert steps[0] == steps[1], (seed, shape, about)
    return split


@pytest.mark.filterwarnings("error::repro.CoverageWarning")
@pytest.mark.parametrize("draw", LAYERS)
def test_a_split_layer_gives_torchs_values_indices_and_strides(draw, device, monkeypatch):
    monkeypatch.setattr(planner, "fit_of", lambda *_: Fit())  # as on an install with no native kernels
    seeds = range(SEEDS if draw in LAYERS[:4] else SEEDS // 3)
    limits = [256] if "norm" in draw.__name__ or draw in (softmax, cross_entropy) else [256, 1024, 1024]
    assert _compare(draw, seeds, device, limits) >= len(seeds) // 4


@pytest.mark.parametrize("draw", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_audit_checks_each_layer_and_raises_no_false_alarm(draw, dtype, device, tmp_path):
    for seed in range(SEEDS // 6):
        rng = random.Random(seed)
        shape, layer, about, *others = draw(rng)
        tensors = [x.to(dtype) for x in _tensors(rng, [shape, *others], device)]
        with repro.guard(), repro.audit(tmp_path) as audit:
            try:
                _both_ways(layer, tensors)
            except NotImplementedError:  # the CPU lacks a few kernels in half precision
                continue
        assert audit.checked and not audit.findings, (seed, shape, about)
