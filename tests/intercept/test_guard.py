"""The guard, with a limit of 4096 bytes in place of 2^31."""

import copy
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import repro
from repro import CoverageWarning, WrongResultWarning
from tests.intercept.conftest import pretending
from tests.intercept.faults import faulty, wrong_past

pytestmark = pytest.mark.filterwarnings("ignore:.*eager matmuls are not covered")
needs_get_kernel = pytest.mark.skipif(
    not hasattr(torch.library, "get_kernel"), reason="matmuls need torch 2.9"
)


def integers(*shape, device="cpu"):
    return torch.randint(-2, 3, shape, device=device).float()


def network(device="cpu"):
    model = nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.ReLU(), nn.ConvTranspose3d(4, 2, 2, stride=2)).to(
        device
    )
    for parameter in model.parameters():
        parameter.data = integers(*parameter.shape, device=device)
    return model


def step(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y.sum(), [x, *model.parameters()])


def calls(guard):
    return sorted(each.call.partition(" float")[0].partition(" bfloat")[0] for each in guard.reroutes)


EVERY_PASS = sorted(
    f"{part}{name}"
    for part in ("", "input gradient of ", "weight gradient of ")
    for name in ("conv3d", "conv_transpose3d")
)


def test_a_training_step_is_rerouted_and_right(small_limit, device):
    model, x = network(device), integers(2, 2, 6, 7, 8, device=device)
    expected = step(model, x)
    with repro.guard() as guard:
        got = step(model, x)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert [each.stride() for each in got] == [each.stride() for each in expected]
    assert calls(guard) == EVERY_PASS
    assert {each.rule for each in guard.reroutes} == {"conv-size"}


def test_with_no_rule_firing_no_bit_changes(device):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(288, 5)).to(device)
    x = torch.randn(4, 3, 8, 8, device=device)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        expected = step(model, x)
        with repro.guard() as guard:
            got = step(model, x)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert not guard.reroutes


def test_it_hides_a_fault_and_removing_it_brings_that_back(small_limit):
    x, w = integers(1, 8, 40, 40), integers(8, 8, 3, 3)
    right = F.conv2d(x, w)
    with faulty("_convolution", wrong_past(1024)):
        guard = repro.guard()
        assert torch.equal(F.conv2d(x, w), right)
        guard.remove()
        guard.remove()
        assert not torch.equal(F.conv2d(x, w), right)


def test_guards_nest_and_go_in_any_order(small_limit):
    x, w = integers(1, 8, 400), integers(8, 8, 3)
    first, second = repro.guard(), repro.guard()
    for leaving in (first, second):
        F.conv1d(x, w)
        leaving.remove()
    F.conv1d(x, w)
    assert [guard.reroutes[0].times for guard in (first, second)] == [1, 2]


@pytest.mark.parametrize("recompute", [False, True])
def test_the_backward_pass_is_guarded_after_the_with_has_ended(small_limit, device, recompute):
    model, x = network(device), integers(2, 2, 6, 7, 8, device=device).requires_grad_()
    with repro.guard() as guard:
        y = checkpoint(model, x, use_reentrant=False) if recompute else model(x)
    y.sum().backward()
    assert calls(guard) == EVERY_PASS
    assert {each.times for each in guard.reroutes if each.call.startswith("conv3d")} == {1 + recompute}


def test_autocast_and_other_threads(device):
    model, x = network(device), integers(2, 2, 6, 7, 8, device=device)

    def work():
        with pretending(), torch.autocast(device, torch.bfloat16):
            step(model, x)

    with repro.guard() as guard:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert calls(guard) == EVERY_PASS
    assert all("bfloat16" in each.call for each in guard.reroutes)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("how", ["trace", "script", "export", "freeze"])
def test_models_that_were_captured_before(small_limit, device, how):
    model, x = network(device).eval(), integers(2, 2, 6, 7, 8, device=device)
    if how != "export" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    if how == "freeze" and device == "cpu":
        pytest.skip("freezing fuses a convolution and its ReLU for cuDNN only")
    captured = {
        "trace": lambda: torch.jit.trace(model, x),
        "script": lambda: torch.jit.script(model),
        "export": lambda: torch.export.export(model, (x,)).module(),
        "freeze": lambda: torch.jit.optimize_for_inference(torch.jit.script(model)),
    }[how]()
    with repro.guard() as guard:
        got = captured(x)
    assert torch.equal(got, model(x))
    assert calls(guard) == ["conv3d", "conv_transpose3d"]


LONG = 5000
FORMS = {
    "mm": lambda a, b, c: a @ b,
    "mm-out": lambda a, b, c: torch.mm(a, b, out=a.new_empty(0)),
    "linear": lambda a, b, c: F.linear(a, b.T, c[0]),
    "addmm-scaled": lambda a, b, c: torch.addmm(c, a, b, beta=2, alpha=3),
    "addmm-ignores-nan": lambda a, b, c: torch.addmm(c / 0, a, b, beta=0),
    "addmm-in-place": lambda a, b, c: c.clone().addmm_(a, b),
    "addmm-out": lambda a, b, c: torch.addmm(c, a, b, out=torch.empty_like(c)),
    "activation": lambda a, b, c: torch._addmm_activation(c[0], a, b),
    "bmm": lambda a, b, c: a.expand(2, -1, -1).bmm(b.expand(2, -1, -1)),
    "baddbmm": lambda a, b, c: c[None].clone().baddbmm_(a[None], b[None], alpha=2),
    "addbmm": lambda a, b, c: torch.addbmm(c, a.expand(2, -1, -1), b.expand(2, -1, -1)),
    "mv": lambda a, b, c: a @ b[:, 0],
    "addmv": lambda a, b, c: torch.addmv(c[:, 0], a, b[:, 0]),
    "dot": lambda a, b, c: a[0] @ b[:, 0],
    "vdot": lambda a, b, c: torch.vdot(a[0] * 1j, b[:, 0] + 1j),
    "einsum": lambda a, b, c: torch.einsum("ik,kj->ji", a, b),
}


@needs_get_kernel
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_matmul(small_limit, device, form):
    tensors = [integers(*shape, device=device) for shape in ((3, LONG), (LONG, 4), (3, 4))]
    expected = FORMS[form](*tensors)
    with repro.guard() as guard:
        got = FORMS[form](*tensors)
    assert torch.equal(got, expected)
    assert [each.rule for each in guard.reroutes] == ["matmul-dimension"]


def test_a_bad_call_gets_torch_s_own_error(small_limit):
    bad = (
        lambda: F.conv2d(integers(1, 3, 90, 90), integers(4, 5, 3, 3)),
        lambda: torch.mm(integers(2, 3, LONG), integers(LONG, 2)),
        lambda: torch.mm(integers(3, LONG), integers(7, 2)),
    )
    for call in bad:
        with pytest.raises(RuntimeError) as plain:
            call()
        with repro.guard(), pytest.raises(RuntimeError) as guarded:
            call()
        assert str(guarded.value) == str(plain.value)
    with pytest.raises(TypeError, match="takes no model"):
        repro.guard(network())


def test_verify_reroutes_a_wrong_result_and_only_that():
    large, small, w = integers(1, 8, 12, 12), integers(1, 8, 5, 5), integers(8, 8, 3, 3)
    right = F.conv2d(large, w)

    faults = [1]  # once only, since "split" goes back to torch with a tensor this small

    def spoil(result, *_):
        result.view(-1)[-1] += faults.pop() if faults else 0

    with faulty("_convolution", spoil), repro.guard(verify=True) as guard:
        with pytest.warns(WrongResultWarning, match="1 of 800 values are wrong"):
            assert torch.equal(F.conv2d(large, w), right)
        assert torch.equal(F.conv2d(large, w), right)
        F.conv2d(small, w)
    assert [(each.rule, each.times) for each in guard.reroutes] == [("verify", 2)]


@pytest.mark.parametrize("tuned", [False, True], ids=["static", "dynamic"])
def test_compiled_code_reaches_the_guard(small_limit, device, tuned):
    model, x = network(device), integers(2, 2, 6, 7, 8, device=device)
    options = {"coordinate_descent_tuning": True} if tuned else {}
    compiled = torch.compile(copy.deepcopy(model), dynamic=tuned, fullgraph=True, options=options)
    expected = step(model, x)
    with repro.guard() as guard:
        got = step(compiled, x)
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert calls(guard) == EVERY_PASS


def test_a_large_matmul_is_kept_from_inductor_even_if_it_was_compiled_before(small_limit, device):
    from torch._inductor.utils import run_and_get_code

    a, b = integers(100, 8, device=device), integers(8, 100, device=device)
    compiled = torch.compile(lambda a, b: a @ b)
    assert "repro.dispatched" not in run_and_get_code(compiled, a, b)[1][0]
    with repro.guard(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert torch.equal(compiled(a, b), a @ b)
    assert "repro::dispatched" in {event.name for event in profile.events()}


@pytest.mark.gpu
def test_cuda_graphs(small_limit):
    model, x = network("cuda"), integers(2, 2, 6, 7, 8, device="cuda")
    model(x)
    earlier, graph = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(earlier):
        model(x)
    with torch.no_grad(), repro.guard() as guard:
        model(x)
        with torch.cuda.graph(graph):
            y = model(x)
        x.copy_(integers(*x.shape))
        model[0].weight.neg_()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            graph.replay()
        with pytest.warns(CoverageWarning, match="captured earlier"):
            earlier.replay()
    assert torch.equal(y, model(x))
    assert {each.times for each in guard.reroutes} == {2}


@pytest.mark.gpu
@pytest.mark.native
def test_fast_takes_a_narrow_layer():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the native kernels are preferred on Hopper only")
    x, w = (
        integers(1, 16, 32, 128, 128, device="cuda").bfloat16(),
        integers(16, 16, 1, 3, 3, device="cuda").bfloat16(),
    )
    with repro.guard(fast=True) as guard:
        got = F.conv3d(x, w)
    assert torch.equal(got, F.conv3d(x, w))
    assert [(each.backend, each.rule) for each in guard.reroutes] == [("native", None)]
