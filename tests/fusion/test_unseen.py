"""Every way to read or write a deferred tensor sees the right values."""

import copy
import ctypes
import io
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import repro
from repro.fusion import engine
from repro.intercept import fusing as wiring
from repro.runtime import native
from tests.fusion.conftest import fusing, is_pending, ours

pytestmark = pytest.mark.native


def chain(x):
    return (x * 3).relu() - 1


def inputs(device):
    return torch.randn(16, 32, generator=torch.Generator().manual_seed(0)).to(device)


def saved_and_loaded(y):
    torch.save(y, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def as_data(y):
    parameter = torch.nn.Parameter(torch.empty(0, device=y.device))
    parameter.data = y
    return parameter.data


def in_a_thread(y):
    found = []
    (thread := threading.Thread(target=lambda: found.append(torch.from_dlpack(y)))).start()
    thread.join()
    return found[0]


class Subclass(torch.Tensor):
    pass


READERS = {
    "numpy": lambda y: torch.from_numpy(y.numpy(force=True)).to(y.device),
    "dlpack": torch.from_dlpack,
    "data": lambda y: y.data,
    "assigned data": as_data,
    "pickle": lambda y: pickle.loads(pickle.dumps(y)),
    "save": saved_and_loaded,
    "deepcopy": copy.deepcopy,
    "parameter": lambda y: torch.nn.Parameter(y).detach(),
    "set_": lambda y: torch.empty(0, device=y.device).set_(y),
    "storage": lambda y: torch.empty(0, device=y.device).set_(y.untyped_storage()).view(y.shape),
    "subclass": lambda y: y.as_subclass(Subclass).as_subclass(torch.Tensor),
    "bits": lambda y: y.view(torch.int32).view(torch.float32),
    "negated view": lambda y: -torch._neg_view(y).clone(),
    "copy on write": torch._lazy_clone,
    "thread": in_a_thread,
    "vmap": torch.vmap(lambda row: row + 0),
    "sparse": lambda y: y.to_sparse().to_dense(),
    "resize_": lambda y: y.resize_(32, 32)[:16],
    "compile": torch.compile(lambda y: y + 0, backend="eager"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", READERS)
def test_a_reader_sees_the_values(device, name, mode):
    x = inputs(device)
    with mode(), fusing(device):
        y = chain(ours(x))
        assert is_pending(y)
        got = READERS[name](y)
    assert torch.equal(got, chain(x))


def test_a_pointer_has_the_values_and_may_write_to_them():
    x = inputs("cpu")
    with fusing():
        y = chain(ours(x))
        later = y + 1
        values = (ctypes.c_float * 512).from_address(y.data_ptr())
        assert list(values) == chain(x).flatten().tolist()
        values[0] = 7
        assert y[0, 0] == 7 and torch.equal(later, chain(x) + 1)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_operand_may_change_before_the_chain_runs(device, mode):
    x = inputs(device)
    with mode(), fusing(device):
        row, plain, deferred = x[0] + 0, x + 0, ours(x)
        row.data_ptr(), plain.data_ptr()
        y = (chain(deferred) * row + plain) * deferred
        torch.from_dlpack(row).zero_(), plain.zero_(), deferred.mul_(0), deferred[0].fill_(3)
    assert torch.equal(y, (chain(x) * x[0] + x) * x)


def test_a_storage_that_is_freed_has_been_read(device):
    """FSDP frees a parameter's in this way."""
    x = inputs(device)
    with fusing(device):
        y = chain(source := ours(x))
        source.untyped_storage().resize_(0)
        assert torch.equal(y, chain(x))


def test_a_view_sees_a_change_in_place(device):
    x = inputs(device)
    with fusing(device):
        y = ours(x)
        view, before = y.t()[3:], y * 1
        y.mul_(2).relu_()
        assert is_pending(view) and y._version == 2
    assert torch.equal(view, (x * 2).relu().t()[3:]) and torch.equal(before, x)


WRONG_CALLS = {
    "shapes": lambda y: y + y.t(),
    "view": lambda y: y.t().view(-1),
    "size": lambda y: y.view(7, -1),
    "bounds": lambda y: y.as_strided((1000,), (1,)),
    "overlap": lambda y: y.view(-1)[1:].add_(y.view(-1)[:-1]),
    "expanded": lambda y: y[:1].expand(4, 32).mul_(2),
    "overflow": lambda y: y.half().masked_fill(y > 0, 1e9),
    "dtype": lambda y: torch.where(y, y, y),
    "cat": lambda y: torch.cat([y, y.t()]),
    "pad": lambda y: F.pad(y, (40, 0), "reflect"),
    "dimension": lambda y: y.sum(2),
    "bias": lambda y: F.conv2d(y.view(1, 8, 8, 8), y.new_ones(8, 8, 1, 1), y.new_ones(5)),
    "groups": lambda y: F.group_norm(y.view(1, 8, 64), 3),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_a_wrong_call_raises_at_once(device, name):
    x = inputs(device)
    with pytest.raises((RuntimeError, IndexError)) as theirs:
        WRONG_CALLS[name](chain(x))
    with fusing(device):
        y = chain(ours(x))
        with pytest.raises((theirs.type, ValueError)):
            WRONG_CALLS[name](y)
        assert torch.equal(y, chain(x))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_and_a_hook_get_the_values(device, reentrant):
    def gradient():
        x, seen = inputs(device).requires_grad_(), []
        y = checkpoint(lambda x: chain(x * x), ours(x), use_reentrant=reentrant)
        y.register_hook(lambda grad: seen.append(grad.tolist()))
        (y * y).backward(ours(x.detach()))
        return x.grad.tolist(), seen

    expected = gradient()
    with fusing(device):
        assert gradient() == expected


def test_a_collective_gets_the_values(tmp_path):
    x = inputs("cpu")
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        with fusing():
            dist.all_gather_into_tensor(into := torch.empty_like(x), chain(ours(x)))
    finally:
        dist.destroy_process_group()
    assert torch.equal(into, chain(x))


def test_threads_share_pending_values(device):
    x, wrong = inputs(device), []

    def work(shared):
        with fusing(device):
            for step in range(50):
                if not torch.equal(
                    torch.from_dlpack(shared[step] + step), torch.from_dlpack(expected + step)
                ):
                    wrong.append(step)

    expected = chain(x)
    with fusing(device):
        shared = [chain(ours(x)) for _ in range(50)]
        threads = [threading.Thread(target=work, args=(shared,)) for _ in range(3)]
        [each.start() for each in threads], [each.join(60) for each in threads]
    assert not wrong and not any(each.is_alive() for each in threads)


def test_the_guards_end_launches_what_is_pending(device):
    with fusing(device):
        assert is_pending(y := chain(ours(inputs(device))))
    assert not is_pending(y)


def test_a_long_chain_is_cut(device):
    def long(x):
        for _ in range(150):
            x = x * 0.5 + 1
        return x

    with fusing(device) as guard:
        got = long(ours(inputs(device)))
    assert torch.equal(got, long(inputs(device))) and "its length" in str(guard.summary())


def test_fuse_false_runs_each_call_at_once(device):
    with fusing(device, fuse=False) as guard:
        assert not is_pending(chain(ours(inputs(device))))
    assert not guard.summary().fused
    with pytest.raises(TypeError, match="fuse is str"):
        repro.guard(fast=True, fuse="no")


def test_the_self_test_notices_a_route_that_does_not_ask(monkeypatch):
    with fusing():
        assert wiring.is_on() and engine.lost_route(native.load()) is None
    monkeypatch.setattr(torch, "from_dlpack", lambda x: torch.empty(4))
    assert engine.lost_route(native.load()) == "DLPack"


def test_a_meta_tensor_with_symbolic_sizes_passes_the_hooks():
    from torch._subclasses.fake_tensor import FakeTensorMode, in_kernel_invocation_manager
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    mode = FakeTensorMode(shape_env=ShapeEnv())
    x = mode.from_tensor(torch.empty(4, 6), static_shapes=False)
    for guard in (repro.guard, fusing):
        with guard(), in_kernel_invocation_manager(mode):
            torch.ones(1).neg()
            assert torch.ops.aten.silu(x).dim() == 2


@pytest.mark.gpu
@pytest.mark.parametrize("event", [torch.cuda.Event, torch.Event], ids=["wrapped", "unseen"])
def test_another_stream_that_waits_for_an_event_gets_the_values(event):
    x, other = inputs("cuda"), torch.cuda.Stream()
    with fusing("cuda"):
        for _ in range(2):  # the second time, nothing is compiled meanwhile
            y = chain(ours(x))
            (done := event()).record()
            torch.cuda._sleep(10**8)
            with torch.cuda.stream(other):
                done.wait()
                got = y.cpu()
            assert torch.equal(got, chain(x.cpu()))


@pytest.mark.gpu
def test_a_synchronization_launches_what_is_pending():
    with fusing("cuda"):
        for wait in (
            torch.cuda.synchronize,
            torch.cuda.current_stream().synchronize,
            torch.cuda.Event().record,
        ):
            assert is_pending(y := chain(ours(inputs("cuda"))))
            wait()
            assert not is_pending(y)


@pytest.mark.gpu
def test_a_cuda_graph_reads_its_input_at_each_replay():
    x, graph = inputs("cuda"), torch.cuda.CUDAGraph()
    with fusing("cuda"):
        static = chain(ours(x))
        with torch.cuda.graph(graph):
            y = chain(ours(static))
        static.copy_(ours(x) * 2)
        graph.replay()
        assert torch.equal(y, chain(x * 2))


@pytest.mark.gpu
def test_a_triton_kernel_reads_the_values():
    triton, tl = pytest.importorskip("triton"), pytest.importorskip("triton.language")
    globals()["tl"] = tl

    @triton.jit
    def copy_(source, destination):
        tl.store(destination + tl.arange(0, 512), tl.load(source + tl.arange(0, 512)))

    x = inputs("cuda")
    with fusing("cuda"):
        copy_[(1,)](chain(ours(x)), got := ours(x) * 0)
        assert torch.equal(got + 0, chain(x))
