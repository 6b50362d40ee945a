"""Later calls of a public function are replayed in C++. They must give what its first call would."""

import gc
import sys
import weakref
from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

import repro
from repro import ops
from repro.internals.dispatcher import TorchDispatchMode
from repro.runtime import settings

pytestmark = pytest.mark.native

IMAGE = (2, 4, 5, 6)
# Ours, torch's, and the arguments. A list stands for a tensor of that shape.
CALLS = {
    "conv": (repro.conv2d, F.conv2d, [[*IMAGE], [3, 4, 3, 3], [3], 2, 1]),
    "conv with no bias": (repro.conv_transpose1d, F.conv_transpose1d, [[4, 7], [4, 2, 3], None, 2]),
    "matmul": (repro.matmul, torch.matmul, [[5, 7], [7, 3]]),
    "batches": (repro.matmul, torch.matmul, [[2, 5, 7], [2, 7, 3]]),
    "linear": (repro.linear, F.linear, [[2, 5, 7], [3, 7], [3]]),
    "permute": (repro.permute, torch.permute_copy, [[*IMAGE], (3, 1, 0, 2)]),
    "group norm": (repro.group_norm, F.group_norm, [[*IMAGE], 2, [4], [4]]),
    "instance norm": (repro.instance_norm, F.instance_norm, [[*IMAGE], None, None, [4]]),
    "pad": (repro.pad, F.pad, [[*IMAGE], (1, 2, 0, 1), "reflect"]),
    "interpolate": (repro.interpolate, F.interpolate, [[*IMAGE], None, 2.0, "bilinear"]),
}
WARM = 5  # calls after which both passes are replayed


@pytest.fixture(autouse=True)
def nothing_is_recorded_yet():
    settings.announce_change()


@contextmanager
def python_calls():
    """The modules of the package whose functions run, on this thread."""
    names = []
    sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_globals["__name__"]))
    try:
        yield names
    finally:
        sys.setprofile(None)
        names[:] = [name for name in names if name.startswith("repro.") and name != "repro.runtime.replays"]


def arguments(given, device, grad=False):
    options = {"dtype": torch.float64, "device": device, "requires_grad": grad}
    return [torch.randn(x, **options) if isinstance(x, list) else x for x in given]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("backend", ["auto", "native"])
@pytest.mark.parametrize("name", CALLS)
def test_both_passes_leave_python_and_stay_right(name, backend, grad, device):
    ours, theirs, given = CALLS[name]

    def results(function, args, **backend):
        y, leaves = function(*args, **backend), [x for x in args if torch.is_tensor(x)]
        return (y, *torch.autograd.grad(y, leaves, y.detach().cos())) if grad else y

    for turn in range(WARM + 1):
        args = arguments(given, device, grad)
        with python_calls() as ran, torch.autograd.set_multithreading_enabled(False):
            got = results(ours, args, backend=backend)
        torch.testing.assert_close(got, results(theirs, args))
        assert ran if turn == 0 else turn < WARM or not ran


def test_a_kind_holds_the_numbers_the_layout_and_autocast(device):
    x = torch.randn(IMAGE, device=device)
    last, w = x.contiguous(memory_format=torch.channels_last), torch.randn(3, 6, device=device)
    for _ in range(WARM):
        for given in (x, last, x.double(), torch._neg_view(x)):
            for pads, value in (((1, 2), 0.0), ((2, 1), 0.0), ((1, 2), -0.0), ((1, 2), 3)):
                got, right = (
                    repro.pad(given, pads, value=value, backend="native"),
                    F.pad(given, pads, value=value),
                )
                assert torch.equal(got, right) and torch.equal(got.signbit(), right.signbit())
                assert got.stride() == right.stride()
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast(device, dtype):
                assert repro.linear(x, w).dtype == dtype
        assert repro.linear(x, w).dtype == torch.float32
        assert repro.transpose(x, dim0=1, dim1=2).shape != repro.transpose(x, dim0=1, dim1=3).shape


def test_a_replay_reads_each_slice_of_one_storage_at_its_own_offset(device):
    stack, b = arguments([[WARM, 2, 3, 4, 8], [1, 3, 8, 5]], device)
    for a in stack:  # the batch dimensions do not merge, so each of two launches gets an offset
        torch.testing.assert_close(repro.matmul(a, b, backend="native"), a @ b)


def test_one_tensor_in_two_places_is_not_recorded_as_one(device):
    a, b = torch.randn(2, 4, 4, dtype=torch.float64, device=device).unbind()
    for _ in range(WARM):
        repro.matmul(a, a)
    torch.testing.assert_close(repro.matmul(a, b), a @ b)


def test_out_is_checked_for_overlap_at_every_call(device):
    x, out = torch.randn(4, 4, device=device), torch.empty(4, 4, device=device)
    for version in range(WARM):
        assert repro.permute(x, (1, 0), out=out) is out and out._version > version
    with pytest.raises(ValueError, match="overlaps"):
        repro.permute(x, (1, 0), out=x.view(4, 4))


@pytest.mark.parametrize("backend", ["auto", "native"])
def test_running_statistics_move_at_every_call(backend, device):
    ours, theirs = ([torch.ones(4, dtype=torch.float64, device=device) for _ in range(2)] for _ in range(2))
    for _ in range(WARM):
        (x,) = arguments([[*IMAGE]], device)
        torch.testing.assert_close(
            repro.instance_norm(x, *ours, backend=backend), F.instance_norm(x, *theirs)
        )
    torch.testing.assert_close(ours, theirs)


def test_modes_overrides_and_tangents_are_never_passed_by(device):
    a, b = arguments([[5, 7], [7, 3]], device)
    seen = []

    class Functions(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return seen.append("function") or function(*args, **(kwargs or {}))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return seen.append(str(function)) or function(*args, **(kwargs or {}))

    for _ in range(WARM):
        repro.matmul(a, b)
    for mode in (Functions(), Operators()):
        with mode:
            repro.matmul(a, b)
    assert {"function", "repro.matmul.default"} <= set(seen)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        repro.matmul(forward_ad.make_dual(a, a.clone()), b)
    with ops.override(limit=16):
        for _ in range(WARM):
            with python_calls() as ran:
                repro.matmul(a, b)
            assert ran


def test_replayed_gradients_can_be_differentiated_and_keep_no_tensor(device):
    for _ in range(WARM):
        x, w = arguments([[1, 2, 4], [2, 2, 2]], device, grad=True)
        assert torch.autograd.gradgradcheck(lambda *x: repro.conv1d(*x, backend="native").relu_(), (x, w))
    y, held = repro.conv1d(x, w, backend="native"), weakref.ref(x)
    w.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    del x, y
    gc.collect()
    assert held() is None
