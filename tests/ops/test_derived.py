"""Cuts that trials find agree with torch, and those that only seem to hold are not taken."""

import contextlib
import os
import signal

import pytest
import torch

from repro import ops
from repro.intercept import hooks, large
from repro.internals.hooks import all_overloads
from repro.oracle import checking, effects
from repro.records import Args, Call, signature
from repro.runtime import derived, experiments
from repro.runtime.native import Declined
from tests import opinfo


def outputs(run, op, args):
    call = Call(op, Args(opinfo.copied(dict(args))))
    torch.manual_seed(0)
    return effects.outputs(call, run(call))


def by_torch(call):
    return signature.of(call.op)(call.args)


def agrees(op, args, limit=None):
    """False if it gets no cut. By default the limit is just past the call's largest tensor."""
    try:
        right = outputs(by_torch, op, args)
    except NotImplementedError:  # a sample that only a GPU can run
        return False
    limit = limit or max(x.numel() for x in signature.tensors_of([right, dict(args)])) + 2
    with ops.override(limit=limit), contextlib.suppress(Declined):
        got = outputs(derived.run, op, args)
        for mine, theirs in zip(got, right, strict=True):
            if theirs is None or checking.is_random(Call(op, args)):
                assert getattr(mine, "shape", None) == getattr(theirs, "shape", None)
            else:
                inexact = theirs.is_floating_point() or theirs.is_complex()
                share = torch.finfo(theirs.dtype).eps ** 0.5 if inexact else 0
                if inexact and theirs.itemsize == 1:  # 8-bit floats have next to no operators
                    mine, theirs = mine.float(), theirs.float()
                scale = float(theirs.abs().nan_to_num(0, 0).max()) if share and theirs.numel() else 0
                torch.testing.assert_close(mine, theirs, rtol=share, atol=share * scale, equal_nan=True)
        return True
    return False


def calls_of(info, overloads, most):
    for sample in opinfo.samples(info, "cpu", most):
        with opinfo.Calls(overloads) as calls:
            opinfo.run(info, sample)
        for overload, args in calls.found:
            if any(x.numel() > 3 for x in signature.tensors_of(args)):
                yield signature.name_of(overload), args


def test_torchs_samples_agree(monkeypatch):
    # A guessed shape may hang a kernel in its fork. These samples are tiny, so that need not take a minute.
    monkeypatch.setattr("repro.runtime.experiments._SECONDS", 10)
    unsafe = {
        x for x in all_overloads() if hooks._has_own_kernel(x) and large.must_split(signature.name_of(x))
    }
    turn, cut = int(os.environ.get("REPRO_OPINFO_SEED", 0)), set()
    for info in opinfo.infos() if opinfo.EVERYTHING else opinfo.infos()[turn % 4 :: 4]:
        cut |= {op for op, args in calls_of(info, unsafe, 1) if agrees(op, args)}
    assert len(cut) >= 5


def bound(op, *args):
    return op, signature.of(op).bind(args, {})


R = torch.randn
# Each would seem to work place by place, on a few small values or on a small tensor.
TRAPS = {
    "a threshold that few values do not reach": lambda: bound("aten.renorm", R(3, 3000), 2, 0, 40.0),
    "a count that few values do not reach": lambda: bound("aten.renorm", R(3, 3000), 1e-9, 0, 2000.0),
    "a shift by a multiple of all small sizes": lambda: bound("aten.roll", R(9000), [4032], [0]),
    "a far diagonal": lambda: bound("aten.tril", R(100, 100), 80),
    "neighbours that are equal": lambda: bound("aten.unique_consecutive", R(9000).round()),
    "a range that the values set": lambda: bound("aten.histc", R(9000)),
    "a range that all parts nearly share": lambda: bound("aten.histc", R(30, 30, 30), 2),
    "indices into the tensor": lambda: bound("aten.take", R(9000), torch.randint(9000, (9000,))),
    "indices as the result": lambda: bound("aten.argmax", R(9000)),
    "offsets": lambda: (
        "aten.segment_reduce",
        Args(data=R(9000), reduce="sum", offsets=torch.arange(0, 9001, 3)),
    ),
    "a mean": lambda: bound("aten.multi_margin_loss", R(3000, 3), torch.randint(3, (3000,))),
    "none of a set": lambda: (
        "aten.isin.Tensor_Tensor",
        Args(elements=R(9), test_elements=R(9000), invert=True),
    ),
    "statistics that its schema hides": lambda: bound(
        "aten.batch_norm_update_stats", R(3000, 3), R(3), R(3), 0.1
    ),
}


@pytest.mark.parametrize("name", TRAPS)
def test_a_cut_that_only_seems_to_hold_fails_before_it_meets_real_values(name, monkeypatch):
    torch.manual_seed(0)
    op, args = TRAPS[name]()
    tried = []
    monkeypatch.setattr(derived, "_holds_on_real_values", lambda cut, flat: tried.append(cut))
    assert not agrees(op, args, limit=2048) and not tried


def test_slabs_keep_the_alignment_that_a_kernel_wants():
    a, b = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((1003, 8), (8, 8)))
    with torch.profiler.profile(record_shapes=True) as profile:
        assert agrees(*bound("aten._int_mm", a, b), limit=4096)
    rows = {event.input_shapes[0][0] for event in profile.events() if event.name == "aten::_int_mm"}
    assert min(rows - {7}) >= 32


def test_an_experiment_that_crashes_has_no_answer_and_the_search_goes_on():
    def crash():
        os.kill(os.getpid(), signal.SIGFPE)

    def search():
        return [experiments.answer(f"test {at}", each, True) for at, each in enumerate((int, crash, list))]

    assert experiments.search(search) == [0, None, []]
