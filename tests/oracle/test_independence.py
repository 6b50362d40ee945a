"""The oracle shares nothing with the splits, so it finds a fault that is planted in any of them."""

import random
from dataclasses import replace

import pytest
import torch

import repro
from repro import ops
from repro.cases.trial import inputs_of
from repro.hunt.guide import Guide
from repro.hunt.sketches import is_valid, operations_like, setup_of
from repro.oracle import checking, effects
from repro.records import Args, Call
from repro.records.calls import family
from repro.runtime.operation import by_operator, operation_for, operations
from repro.runtime.planner import execute
from repro.runtime.split import Axes
from tests.oracle.slabs import in_small_slabs

DRAWN = [
    (each, like)
    for each in operations_like("")
    for like in each.draws.names
    if each.split is not by_operator and each.split
]
X, MATRIX = torch.randn(6, 4, 8, 8), torch.eye(5).expand(6, 5, 5) + 0.1
PLACES = torch.arange(64).view(8, 8).expand(6, 4, 8, 8).contiguous()
# The operations that no hunt draws.
OTHERS = {
    "aten.flip": Args(input=X, dims=[0, 2]),
    "aten.prod.dim_int": Args(input=X, dim=1, keepdim=False, dtype=None),
    "aten.max_unpool2d": Args(input=X, indices=PLACES, output_size=[9, 9]),
    "aten.linalg_solve_triangular": Args(
        input=MATRIX, B=X[:, 0, :5], upper=True, left=True, unitriangular=False
    ),
    "aten.mul.Tensor": Args(input=X, other=X),
    "aten.sin": Args(input=X),
}


def plant(monkeypatch):
    """A simulated fault: the first result of each slab is 1 too large."""

    def tile(axes, *args, original=Axes.tile):
        if not hasattr(compute := axes.compute, "planted"):
            axes.compute = lambda *args: [x + 1 if at == 0 else x for at, x in enumerate(compute(*args))]
            axes.compute.planted = True
        return original(axes, *args)

    monkeypatch.setattr(Axes, "tile", tile)


def passes(call):
    before, call = effects.snapshot(call), effects.snapshot(call)
    with ops.override(limit=4096):
        result = execute(call, "split")
    return checking.check(before, effects.outputs(call, result)).ok


@pytest.mark.parametrize(("operation", "like"), DRAWN, ids=[like for _, like in DRAWN])
def test_a_fault_in_the_split_of_a_drawn_call_is_found(operation, like, device, monkeypatch):
    if ("attention" in like or "rms" in like) and ("cpu" in like) != (device == "cpu"):
        pytest.skip("this operator is for the other device")
    draws = (
        operation.draws.draw(Guide().draw(random.Random(seed)), like, device == "cuda") for seed in range(99)
    )
    least = 300 if like == "nonzero" else 3  # of the first size, so that there are several slabs
    small = (
        replace(x, sizes=tuple(n % 3 + (3 if at else least) for at, n in enumerate(x.sizes))) for x in draws
    )
    call = inputs_of(setup_of(next(filter(is_valid, small))), torch.device(device))
    in_small_slabs(monkeypatch, 4096 if "attention" in like and device == "cuda" else 96)
    assert passes(call)
    plant(monkeypatch)
    assert not passes(call)


@pytest.mark.parametrize("op", OTHERS)
def test_a_fault_in_any_other_split_is_found(op, device, monkeypatch):
    call = Call(op, Args({name: x.to(device) if torch.is_tensor(x) else x for name, x in OTHERS[op].items()}))
    in_small_slabs(monkeypatch)
    try:
        assert passes(call)
    except repro.oracle.CannotCheck as error:
        assert "own kernel" in str(error) and device == "cpu"
        pytest.skip(f"on a CPU, {error}")
    plant(monkeypatch)
    assert not passes(call)


def test_those_are_all_the_splits():
    """But for bernoulli, whose result is random, and SyncBatchNorm, which has no kernel for a CPU.

    Fused SGD has no cut of its own: it takes one that trials find, as ``sin`` may.
    """
    tested = [*(each for each, _ in DRAWN), *map(operation_for, OTHERS)]
    splits = [
        each for each in operations if each.split not in (None, by_operator, *(x.split for x in tested))
    ]
    names = [family(each.operators[0]) for each in splits if each.operators[0].startswith("aten.")]
    assert names == ["batch_norm_elemt", "_fused_sgd"]


def test_a_wrong_cut_is_not_trusted(monkeypatch):
    """A simulated fault: the cut says that a row can be normalized piece by piece."""

    @torch.library.custom_op("planted::normalize", mutates_args=())
    def normalize(input: torch.Tensor) -> torch.Tensor:
        return input / input.sum(1, keepdim=True)

    class Normalize(repro.Operator):
        operators = ("planted::normalize",)

        def cut(self, call):
            return repro.Cut("rc", input="rc")

        def reference(self, call):
            return call.args.input / call.args.input.sum(1, keepdim=True)

    repro.register(Normalize())
    in_small_slabs(monkeypatch)
    call = Call("planted.normalize", Args(input=torch.rand(4, 5000) + 1))
    assert checking.check(call, [normalize(call.args.input)]).ok and not passes(call)
