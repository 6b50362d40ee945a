"""The first run of a compiled graph is checked kernel by kernel, and a wrong kernel is mended."""

import contextlib
import copy
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor import inductor_prims, lowering
from torch.utils.checkpoint import checkpoint

import repro
from repro.compiled import philox, runs
from repro.oracle import programs
from tests.commands import environment
from tests.compiled.planting import aten, lowered, parts_beside_their_cat, scaled, wrong_from

pytestmark = pytest.mark.filterwarnings("error::repro.WrongResultWarning", "error::repro.CoverageWarning")


@contextlib.contextmanager
def one_warning(match):
    with pytest.warns(repro.WrongResultWarning, match=match) as caught:
        yield
    assert [each.category for each in caught].count(repro.WrongResultWarning) == 1


@pytest.fixture
def judged(monkeypatch):
    """The programs that were compared with torch."""
    seen, differing = [], programs.differing
    monkeypatch.setattr(programs, "differing", lambda *args: seen.append(args[0].steps) or differing(*args))
    return seen


def layers(x, w):
    hidden = (x @ w).tanh()
    return (hidden.softmax(1) @ w.T).sin().sum(1), hidden


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_wrong_kernel_is_mended_in_that_call_and_in_later_ones(device, dtype, judged):
    compiled, w = torch.compile(layers), torch.randn(24, 40, device=device, dtype=dtype) / 5
    first, *later = torch.randn(3, 16, 24, device=device, dtype=dtype)
    close = {"rtol": 0.03, "atol": 0.03} if dtype is torch.bfloat16 else {}
    with scaled(aten.tanh.default), repro.guard() as guard:
        with one_warning(r"test_checks.py:\d+ \(hidden = \(x @ w\).tanh\(\)\): \w+ \(tanh"):
            torch.testing.assert_close(compiled(first, w), layers(first, w), **close)
        judged.clear()
        torch.testing.assert_close(compiled(later[0], w), layers(later[0], w), **close)
    torch.testing.assert_close(compiled(later[1], w), layers(later[1], w), **close)
    assert len(guard.findings) == 1 and "wrong result" in str(guard.summary()) and not judged


def filled(x):
    y = torch.empty_like(x)
    y[:2], y[2:] = x[:2].exp(), 1
    return y * 2


FAULTS = {
    "a reduction": (lambda: scaled(aten.amax.default), lambda x: (x * 2).amax(1).exp()),
    "some rows": (lambda: wrong_from(aten.sigmoid.default, 15), lambda x: x.sigmoid().sum(0)),
    "a view": (lambda: lowered(aten.permute.default, lambda right, x, dims: x), lambda x: x.T + x),
    "integers": (
        lambda: lowered(aten.argmax.default, lambda right, x, dim: right(x, 1 - dim)),
        lambda x: x.argmax(0),
    ),
    "a part of a cat": (lambda: scaled(aten.cos.default), lambda x: torch.cat([x @ x, x.cos()]) @ x),
    "a cat that is not written": (
        parts_beside_their_cat,
        lambda x: torch.cat([x.sum(0, True), x.amax(0, True)]),
    ),
    "a scatter": (lambda: scaled(aten.exp.default), lambda x: x.index_add(0, x[0].long().abs(), x.exp())),
    "constants": (
        lambda: scaled(aten.tanh.default),
        lambda x: x[:, :3].tanh() * torch.tensor([1.0, 5, 2], device=x.device),
    ),
    "strides": (lambda: scaled(aten.tanh.default), lambda x: x.T.tanh().as_strided((4, 4), (1, 3), 2) * 2),
    "a blank that is filled": (lambda: scaled(aten.exp.default), filled),
    "a lookup": (lambda: scaled(aten.embedding.default), lambda x: F.embedding(x[0].long().abs(), x)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_each_kind_of_fault_is_mended(device, name):
    (fault, function), x = FAULTS[name], torch.randn(16, 16, device=device)
    with fault(), repro.guard(), one_warning("Eager torch has computed"):
        torch.testing.assert_close(torch.compile(function)(x), function(x))


def test_the_reported_overflow_of_arange(device):
    """pytorch/pytorch#175966. Where this torch has mended it, there is nothing to warn of."""
    with repro.guard(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        got = torch.compile(lambda: torch.arange(11, device=device) * torch.tensor([10**9], device=device))()
    assert got.tolist() == [n * 10**9 for n in range(11)]


def overwritten(x, y):
    result = torch.slice_scatter(x, y[1:3], 0, 1, 3)
    x.zero_()
    return result


# Faults of the passes that come before the lowering, by their numbers at pytorch/pytorch.
REWRITTEN = {
    198094: overwritten,
    183898: lambda x, y: torch.slice_scatter(x, y[:3], 0, 1, 4).sum(),
    182012: lambda x, y: torch.diagonal_scatter(x, y[0]).sum(),
    189518: lambda x, y: x.new_ones((2, 4), dtype=torch.bool).cumsum(1, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("report", REWRITTEN)
def test_a_reported_fault_of_a_pass_is_mended(device, report):
    def results(function, x, y):
        result = function(x := x.clone().requires_grad_(report in (183898, 182012)), y)
        return torch.autograd.grad(result, x) if result.requires_grad else (result, x)

    function = REWRITTEN[report]
    compiled = torch.compile(function)
    with repro.guard(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # a later torch has mended some of them
        for x, y in torch.randn(2, 2, 6, 6, device=device):
            torch.testing.assert_close(results(compiled, x, y), results(function, x, y))


def test_a_wrong_pass_is_mended_in_the_middle_of_a_graph(device):
    def wrong_pass(graph):
        """A simulated fault: it takes a tanh for the identity."""
        for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)

    x, w = torch.randn(16, 24, device=device), torch.randn(24, 40, device=device)
    compiled = torch.compile(layers, options={"post_grad_custom_post_pass": wrong_pass})
    with repro.guard(), one_warning("tanh"):
        for _ in range(2):
            torch.testing.assert_close(compiled(x, w), layers(x, w), rtol=1e-4, atol=1e-4)


def test_a_convolution_does_not_run_again_for_its_bias(device, judged):
    def peeled(right, x, weight, bias, *rest):
        """As on a GPU."""
        return lowering.add(right(x, weight, None, *rest), lowering.view(bias, [8, 1, 1]))

    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8)).to(device)
    with lowered(aten.convolution.default, peeled), repro.guard() as guard, torch.no_grad():
        torch.compile(model)(torch.randn(2, 3, 9, 9, device=device))
    operators = {step.op for steps in judged for step in steps.values()}
    assert "aten.add.Tensor" in operators and "aten.convolution" not in operators and not guard.unchecked


def test_a_convolution_whose_result_is_copied_keeps_its_bias(device):
    model, x = (
        nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)).to(device),
        torch.randn(2, 8, 9, 20, device=device),
    )
    with repro.guard():
        torch.testing.assert_close(torch.compile(model)(x), model(x), rtol=1e-2, atol=1e-2)


def test_a_wrong_backward_pass_is_mended_after_the_guard_has_gone(device):
    def loss(x):
        return checkpoint(lambda x: (x.sin() * x).softmax(0), x, use_reentrant=False).square().sum()

    x = torch.randn(8, 32, device=device, requires_grad=True)
    with scaled(aten.cos.default):
        with repro.guard():
            y = torch.compile(loss)(x)
        with one_warning("cos"):
            torch.testing.assert_close(torch.autograd.grad(y, x), torch.autograd.grad(loss(x), x))


def test_inputs_that_are_changed_in_place_are_mended(device):
    def update(x, cache):
        x.add_(x.sin())
        cache[2:4] = x[:2].sin()
        return x.sum() + cache.sum(0)

    compiled, ours = torch.compile(update), list(torch.randn(2, 8, 32, device=device).unbind())
    ours = [x.clone() for x in ours]
    theirs = copy.deepcopy(ours)
    with scaled(aten.sin.default), repro.guard(), one_warning("sin"):
        for _ in range(2):
            torch.testing.assert_close((compiled(*ours), ours), (update(*theirs), theirs))


def test_a_compiled_optimizer_is_mended(device):
    ours = nn.Linear(8, 16, device=device)
    theirs, x = copy.deepcopy(ours), torch.randn(4, 8, device=device)
    optimizers = [torch.optim.Adam(model.parameters(), foreach=True) for model in (ours, theirs)]
    steps = torch.compile(optimizers[0].step), optimizers[1].step
    wrong = lowered(aten._foreach_sqrt.default, lambda right, xs: right(right(xs)))
    with wrong, repro.guard() as guard, one_warning("foreach_sqrt"):
        for model, step in list(zip((ours, theirs), steps, strict=True)) * 2:
            model(x).square().sum().backward()
            step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not guard.unchecked


def test_a_run_on_zeros_proves_nothing(device):
    compiled, x = torch.compile(lambda x: x.tanh()), torch.randn(8, 8, device=device)
    with scaled(aten.tanh.default), repro.guard() as guard:
        compiled(x * 0)
        assert [each.reason for each in guard.unchecked] == [runs.BLANK]
        with one_warning("tanh"):
            torch.testing.assert_close(compiled(x), x.tanh())
    assert not guard.unchecked


def test_inductor_s_random_numbers_are_known(device):
    if device == "cuda" and torch.__version__ >= "2.12":
        pytest.skip("this torch draws four numbers at a time on a GPU")
    seed = torch.tensor(-(2**61) - 12345, device=device)
    drawn = torch.compile(lambda seed: inductor_prims.random([50, 7], seed, "rand"))(seed)
    assert torch.equal(drawn, philox.uniform([50, 7], seed))


def test_a_wrong_kernel_with_dropout_keeps_its_mask(device):
    def dropped(x):
        torch.manual_seed(1)
        return torch.compile(lambda x: F.dropout(x.exp()))(x), torch.rand(3, device=device)

    x = torch.randn(64, 64, device=device)
    with scaled(aten.exp.default):
        wrong, following = dropped(x)
        with repro.guard(), one_warning("exp"):
            torch.testing.assert_close(dropped(x), (wrong / 1.1, following))


def test_it_is_checked_again_when_a_size_passes_a_limit(device, judged):
    compiled = torch.compile(lambda x: x.sigmoid() * 2, dynamic=True)
    with wrong_from(aten.sigmoid.default, 1000), repro.ops.override(limit=4096), repro.guard():
        for rows in (10, 11, 20):
            compiled(torch.randn(rows, 5, device=device))
        assert len(judged) == 1
        with one_warning("sigmoid"):
            for x in (torch.randn(rows, 5, device=device) for rows in (1200, 1300, 10)):
                torch.testing.assert_close(compiled(x), x.sigmoid() * 2)


def network():
    features = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        nn.MaxPool2d(2),
        nn.Dropout(0.3),
    ]
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(8 * 7 * 7, 32), nn.LayerNorm(32), nn.GELU())


@pytest.mark.parametrize("mode", [None, pytest.param("reduce-overhead", marks=pytest.mark.gpu)])
def test_a_right_model_keeps_its_bits_random_numbers_and_buffers(device, mode, judged, monkeypatch):
    if mode and device == "cpu":
        pytest.skip("CUDA graphs need a GPU")
    # Else each of the two compilations picks its reductions' tiles by timing, and with them a sum's order.
    monkeypatch.setattr("torch._inductor.config.triton.autotune_pointwise", False)
    if device == "cuda" and torch.__version__ >= "2.10":
        monkeypatch.setattr("torch._inductor.config.deterministic", True)

    def trained():
        torch.manual_seed(0)
        model, states = network().to(device), []
        compiled, optimizer = torch.compile(model, mode=mode), torch.optim.SGD(model.parameters(), 0.1)
        for x in torch.randn(4, 4, 3, 16, 16, device=device):
            optimizer.zero_grad()
            with (
                torch.autocast(device, torch.bfloat16),
                torch.backends.cudnn.flags(enabled=True, deterministic=True),
            ):
                compiled(x).float().square().mean().backward()
            optimizer.step()
            states.append(len(judged))
        return model.state_dict(), torch.rand(3, device=device), states

    *expected, _ = trained()
    with repro.guard() as guard:
        *got, counts = trained()
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
    assert counts[0] > 4 and counts == counts[:1] * 4 and not guard.unchecked


@pytest.mark.gpu
def test_a_cuda_graph_replays_the_mended_kernel():
    compiled, w = torch.compile(layers, mode="reduce-overhead"), torch.randn(24, 40, device="cuda") / 5
    with scaled(aten.tanh.default), repro.guard(), one_warning("tanh"):
        for x in torch.randn(5, 16, 24, device="cuda"):
            torch.testing.assert_close(compiled(x, w), layers(x, w))


def test_several_right_results_are_no_fault(device):
    def ambiguous(x, at):
        return x.round().sort(1)[1], x.new_zeros(4, 32).index_put((at,), x + 1), x.round().argmax(1)

    x, at = torch.randn(64, 32, device=device), torch.randint(4, (64,), device=device)
    with repro.guard() as guard:
        torch.compile(ambiguous)(x, at)
    assert not guard.findings


def test_a_buffer_that_a_kernel_never_writes_is_no_fault(device):
    """On a CPU the logarithm gets a buffer, and yet stays in a register."""
    x, target = torch.randn(20, 3, device=device).half(), torch.randint(3, (20,), device=device)
    with repro.guard() as guard:
        torch.compile(lambda x: F.cross_entropy(x * 1, target, ignore_index=1), dynamic=True)(x)
    assert not guard.findings and not guard.unchecked


def onto_itself(x):
    y = x.sin().expand(1, *x.shape)
    return y.index_put((x.new_zeros(1, dtype=torch.int32),), y, accumulate=True)


def test_a_change_through_an_expanded_view_is_no_fault(device):
    x = torch.randn(1, 1, device=device)
    with repro.guard():
        torch.testing.assert_close(torch.compile(onto_itself)(x), onto_itself(x))


def test_the_gradient_of_a_minimum_in_half_precision(device):
    """Of the kind of pytorch/pytorch#186799. Unguarded, it is NaN."""
    x, y = torch.randn(2, 8, 16, device=device).bfloat16().requires_grad_()
    with repro.guard():
        least = torch.compile(lambda x: (x * y + 1).amin(0))(x)
        [grad] = torch.autograd.grad(least.sum(), x)
    assert grad.isfinite().all() and grad.count_nonzero(0).min() >= 1


def test_a_gross_fault_is_mended_where_float64_has_no_room(device, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("simulated")

    monkeypatch.setattr(programs, "check", fail)
    x = torch.randn(512, 256, device=device).half()
    with wrong_from(aten.sigmoid.default, 504), repro.guard(), one_warning("far from eager"):
        torch.testing.assert_close(torch.compile(torch.sigmoid)(x), x.sigmoid())


@pytest.mark.gpu
def test_the_gradient_of_a_table_of_scales_and_shifts():
    """pytorch/pytorch#193061."""

    def block(x, table):
        a, b, c, d = table.chunk(4, 1)
        x = x + F.layer_norm(x, (1024,)) * (1 + a) + b
        return x + F.layer_norm(x, (1024,)) * (1 + c) + d

    inputs = [torch.randn(1, rows, 1024, device="cuda", requires_grad=True) for rows in (32768, 4)]
    grad = torch.randn_like(inputs[0])
    with repro.guard() as guard, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        got = torch.autograd.grad(torch.compile(block)(*inputs), inputs, grad)
    assert not guard.unchecked
    torch.testing.assert_close(got, torch.autograd.grad(block(*inputs), inputs, grad), rtol=1e-3, atol=0.05)


def test_another_library_s_operator_runs_once(device):
    calls = []

    @torch.library.custom_op(f"checked::count_{device}", mutates_args=["x"])
    def count(x: torch.Tensor) -> None:
        calls.append(x.add_(1).numel())

    def function(x):
        count(y := x.sin())
        return y.cos()

    x = torch.randn(8, 8, device=device)
    with scaled(aten.sin.default), repro.guard() as guard, one_warning("sin"):
        torch.testing.assert_close(torch.compile(function)(x), (x.sin() + 1).cos())
    assert calls == [64] and not guard.unchecked


def test_an_audit_names_the_kernel_and_changes_nothing(device, tmp_path):
    x, compiled = (
        torch.randn(8, 8, device=device),
        torch.compile(lambda x: (x.tanh() + 1, torch.randn_like(x))),
    )
    with scaled(aten.tanh.default):
        wrong = compiled(x)[0]
        for _ in range(2):
            with repro.audit(tmp_path) as audit, one_warning("tanh"):
                audit.tries = 0
                assert torch.equal(compiled(x)[0], wrong)
            [finding] = audit.findings
            assert (
                "test_checks.py" in finding.layer
                and "fused" in finding.call
                and "(tanh, add)" in finding.call
            )
            assert "its result is random" in {each.reason for each in audit.unchecked}


def test_buffers_in_a_pool_are_not_judged():
    x, w = torch.randn(16, 24), torch.randn(24, 40)
    with repro.guard(), pytest.warns(repro.CoverageWarning, match="memory_planning"):
        got = torch.compile(layers, options={"memory_planning": True})(x, w)
    torch.testing.assert_close(got, layers(x, w), rtol=1e-4, atol=1e-4)


def test_a_check_with_no_memory_says_so(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("simulated")

    monkeypatch.setattr(programs, "differing", fail)
    with repro.guard() as guard, pytest.warns(repro.CoverageWarning, match="no memory"):
        assert torch.compile(torch.cos)(torch.zeros(3)).tolist() == [1, 1, 1]
    assert [each.reason for each in guard.summary().unchecked] == [runs.NO_MEMORY]


CACHED = """
import torch, repro
from torch._dynamo.utils import counters
from tests.compiled.planting import aten, scaled

x = torch.randn(8, 8, requires_grad=True)
compiled = torch.compile(lambda x: x.sin())
for _ in range(2):
    torch.compiler.reset()
    with scaled(aten.cos.default, cached=True), repro.guard() as guard:
        torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), x)[0], x.cos())
    print(counters["aot_autograd"]["autograd_cache_hit"], len(guard.findings))
"""


def test_a_graph_from_the_caches_is_checked(tmp_path):
    options = {
        "env": environment(TORCHINDUCTOR_CACHE_DIR=str(tmp_path)),
        "capture_output": True,
        "text": True,
    }
    done = subprocess.run([sys.executable, "-c", CACHED], **options)
    assert done.stdout.split() == ["0", "1", "1", "1"], done.stderr
