"""What fast=True and backend="native" take, on tensors and values that are easy to get wrong."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import repro
from tests.csrc.views import FLOATS, randn
from tests.intercept.conftest import large_from

pytestmark = pytest.mark.native

ZEROS, INFINITIES = (0.0, -0.0), (math.inf, -math.inf)
is_shared = torch._C._is_cow_tensor


@pytest.fixture(autouse=True)
def _all_are_large(monkeypatch):
    torch.manual_seed(0)
    with large_from(64, monkeypatch):
        yield


def both(call):
    """torch's result and ours, from the second call too, which takes a shortcut."""
    expected = call()
    with repro.guard(fast=True) as guard:
        got = [call(), call()]
    return expected, got, {each.call.partition(" ")[0] for each in guard.reroutes}


def sprinkled(x, values, share):
    drawn = torch.tensor(values)[torch.randint(len(values), x.shape)].to(x)
    return x.copy_(torch.where(torch.rand(x.shape).to(x.device) < share, drawn, x))


def are_equal(a, b):
    return torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


def assert_same(got, expected):
    """But for the bits of a NaN."""
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit() | got.isnan(), expected.signbit() | expected.isnan())


# Each turns a square matrix into a result or an operand, given the other one.
FORMS = {
    "plain": lambda x, other: x,
    "transposed": lambda x, other: x.T,
    "negated": lambda x, other: torch._neg_view(x),
    "imaginary part of a conjugate": lambda x, other: torch.complex(x.float(), x.float()).conj().imag,
    "expanded": lambda x, other: x[0].expand_as(x),
    "overlapping itself": lambda x, other: x.as_strided(x.shape, (len(x) // 2, 1)),
    "zero tensor": lambda x, other: torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device),
    "lazy clone of the other": lambda x, other: other._lazy_clone().T,
    "the other, transposed": lambda x, other: other.T,
    "a row of the other": lambda x, other: other[3],
    "a row": lambda x, other: x[3],
}


@pytest.mark.parametrize("name", ["copy_", "add_", "div_", "mul"])
def test_copies_and_arithmetic_treat_special_tensors_as_torch_does(device, name):
    values = torch.randn(2, 32, 32, device=device)

    def outcome(first, second):
        x, y = values[0].clone(), values[1].double() if name == "copy_" else values[1].clone()
        x = FORMS[first](x, y)
        y = FORMS[second](y, x)
        clones, version = [t._lazy_clone() for t in (x, y) if not t._is_zerotensor()], x._version
        try:
            result = getattr(x, name)(y)
        except RuntimeError as error:
            return str(error).partition(".")[0], []
        facts = x._version - version, result is x, result.is_neg(), result.stride()
        shared = [is_shared(t) for t in (x, y) if not t._is_zerotensor()]
        # torch's own result is a race on a GPU where an element is written twice, or read as it is written.
        races = name != "mul" and (first == "overlapping itself" or torch._C._is_alias_of(x, y))
        return (facts, shared), clones + [result] * (device == "cpu" or not races)

    pairs = [(x, y) for x in list(FORMS)[:-2] for y in FORMS if x != "zero tensor" or "other" not in y]
    expected, got, taken = both(lambda: [outcome(*pair) for pair in pairs])
    for outcomes in got:
        for pair, ours, theirs in zip(pairs, outcomes, expected, strict=True):
            assert ours[0] == theirs[0] and all(map(are_equal, ours[1], theirs[1])), pair
    assert any(route.startswith(name) for route in taken)


def test_running_statistics_leave_their_lazy_clones_alone(device):
    x = torch.randn(4, 8, 6, device=device)

    def call():
        tensors = [x.clone(), x.new_zeros(8), x.new_ones(8), x.new_ones(8)]
        clones = [t._lazy_clone() for t in tensors]
        y = F.batch_norm(*tensors, training=True)
        return [y, *tensors, *clones], [t._version for t in tensors], is_shared(tensors[0])

    expected, got, taken = both(call)
    assert any("batch_norm" in route for route in taken)
    for tensors, versions, shared in got:
        torch.testing.assert_close(tensors, expected[0])
        assert versions == expected[1] and shared


@pytest.mark.parametrize("backend", ["native", "torch", "split"])
def test_a_transpose_into_a_lazy_clone_of_its_input(device, backend):
    x = torch.randn(40, 40, device=device)
    before, out = x.clone(), x._lazy_clone()
    repro.transpose(x, 0, 1, out=out, backend=backend)
    assert torch.equal(out, before.T) and torch.equal(x, before) and is_shared(x) and out._version > 0


@pytest.mark.parametrize("value", [-0.0, 0.0, -math.inf, math.nan])
def test_padding_keeps_its_value(device, value):
    for dtype in FLOATS:
        x = torch.randn(4, 16).to(device, dtype)
        expected, got, taken = both(lambda x=x: F.pad(x, (1, 2), value=value))
        assert taken == {"constant_pad_nd"}
        got += [repro.pad(x, (1, 2), value=value, backend=backend) for backend in ("native", "auto", "split")]
        for y in got:
            assert_same(y, expected)


def test_casts_arithmetic_and_cat_keep_zeros_infinities_and_nan(device):
    rng, routes = random.Random(0), set()
    for _ in range(8):
        a, b = (
            sprinkled(
                randn(shape, rng.choice(FLOATS), device, "first"), [*ZEROS, *INFINITIES, math.nan, 1e30], 0.8
            )
            for shape in ((8, 64), (64,))
        )
        expected, got, taken = both(
            lambda a=a, b=b: [a + b, a - b, a * b, b / a, torch.empty_like(a).copy_(b), torch.cat([a, -a], 1)]
        )
        routes |= taken
        for ours, theirs in zip(got[1], expected, strict=True):
            assert_same(ours, theirs)
    assert routes == {"add.Tensor", "sub.Tensor", "mul.Tensor", "div.Tensor", "copy_", "cat"}


def both_passes(layer, x, values, share):
    """torch's result and gradient, and ours."""
    x = sprinkled(x.round(), values, share).requires_grad_()
    grad = sprinkled(torch.randn_like(layer(x)).round(), values, share)
    expected, got, taken = both(lambda: [(y := layer(x)).detach(), *torch.autograd.grad(y, x, grad)])
    assert taken
    return zip(got[1], expected, strict=True)


EXACT = {
    "constant": lambda x: F.pad(x, (1, 2, -1, 1)),
    "replicate": lambda x: F.pad(x, (1, 2, 2, 0), "replicate"),
    "reflect": lambda x: F.pad(x, (1, 2, 2, 1), "reflect"),
    "nearest": lambda x: F.interpolate(x, scale_factor=2),
    "nearest-exact": lambda x: F.interpolate(x, scale_factor=(1, 3), mode="nearest-exact"),
    "batch_norm": lambda x: F.batch_norm(x, x.new_ones(8), x.new_ones(8), eps=3),
}


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("layout", ["first", "last"])
def test_layers_and_their_gradients_keep_zeros_infinities_and_nan(device, name, layout):
    for values, share in ((ZEROS, 0.9), ((*INFINITIES, math.nan), 0.05)):
        x = randn([2, 8, 5, 7], torch.float64, device, layout)
        for ours, theirs in both_passes(EXACT[name], x, values, share):
            assert_same(ours, theirs)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("scale", [2, 3, (1, 2), 1.4, (0.6, 5)], ids=str)
def test_linear_resampling_spreads_an_infinity_no_further_than_torch(device, scale, align_corners):
    """torch's own NaN, of an infinity with a weight of 0, depends on how it rounds a position."""

    def layer(x):
        return F.interpolate(x, scale_factor=scale, mode="bilinear", align_corners=align_corners)

    for dtype, layout in ((torch.float32, "first"), (torch.float64, "last")):
        for ours, theirs in both_passes(
            layer, randn([2, 8, 10, 13], dtype, device, layout), [math.inf], 0.01
        ):
            finite = theirs.isfinite()
            torch.testing.assert_close(ours[finite], theirs[finite], rtol=1e-4, atol=1e-4)
            assert ours.isinf().any() and not ours[theirs.isinf()].isnan().any()


@pytest.mark.parametrize("place", [0, 1, 23])
def test_an_infinity_makes_a_running_mean_infinite_wherever_it_lies(device, place):
    x, mean, variance = (torch.ones(shape, device=device) for shape in ((1, 2, 24), 2, 2))
    x[0, 0, place] = -math.inf
    with repro.guard(fast=True) as guard:
        y = F.batch_norm(x, mean, variance, training=True)
    assert guard.reroutes and mean.tolist() == [-math.inf, 1]
    assert y[0, 0].isnan().all() and y[0, 1].eq(0).all() and variance.isnan().tolist() == [True, False]
