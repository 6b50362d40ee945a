"""The operations as torch sees them: opcheck, autocast, fake tensors, compilation, graphs and streams."""

import functools

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

import repro

repro.ops  # noqa: B018 (it defines the operators)
ops = torch.ops.repro
BACKENDS = ["auto", "split", pytest.param("native", marks=pytest.mark.native)]


def model(x, w, v, backend):
    y = repro.conv3d(x, w, padding="same", backend=backend)
    y = repro.conv_transpose3d(y, w, stride=(1, 1, 2), backend=backend)
    return repro.linear(repro.transpose(y, 1, -1, backend=backend), v, v[:, 0], backend=backend)


def operands(device, dtype=torch.float32, width=6, grad=True):
    torch.manual_seed(0)
    shapes = ((2, 4, 3, 5, width), (8, 4, 1, 2, 3), (7, 4))
    return [torch.randint(-1, 2, shape, device=device).to(dtype).requires_grad_(grad) for shape in shapes]


@pytest.mark.parametrize("backend", BACKENDS)
def test_opcheck(backend, device):
    x, w, v = operands(device)
    last = x.detach().contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    rest = ([1, 1, 2], [0, 1, 1], [1, 1, 1], False, [0, 0, 0], 1, False, backend)
    grad = ops.convolution(x, w, None, *rest).detach().requires_grad_()
    for op, args in (
        (ops.convolution, (last, w, torch.ones(8, device=device, requires_grad=True), *rest)),
        (ops.convolution_grad_input, (grad, last, w, *rest)),
        (ops.convolution_grad_weight, (grad, x, w, *rest)),
        (ops.matmul, (x.detach().transpose(1, -1).requires_grad_(), v.detach().T, None, backend)),
        (ops.permute, (x, [4, 0, 2, 1, 3], backend)),
        (ops.permute_into, (v.detach(), [1, 0], v.new_zeros(4, 7), backend)),
    ):
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backend", BACKENDS)
def test_autocast(backend, device):
    tensors = operands(device)
    with torch.autocast(device, torch.bfloat16):
        result = model(*tensors, backend)
        assert repro.matmul(tensors[2].double(), tensors[2].double().T).dtype == torch.float64
    assert result.dtype == torch.bfloat16
    assert torch.equal(result.float(), model(*tensors, "torch"))
    assert [g.dtype for g in torch.autograd.grad(result.sum(), tensors)] == [torch.float32] * 3


def test_fake_and_meta_tensors():
    shape = model(*operands("cpu"), "auto").shape
    assert model(*operands("meta"), "native").shape == shape
    with FakeTensorMode():
        assert model(*operands("cpu"), "native").shape == shape


@pytest.mark.parametrize(("backend", "dynamic"), [("auto", False), ("split", True)])
def test_compiles_as_one_graph(backend, dynamic, device):
    torch.compiler.reset()
    compiler = "inductor" if device == "cuda" and not dynamic else "aot_eager"  # a C++ build is slow
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend=compiler)
    for width in (6, 9) if dynamic else (6,):
        tensors = operands(device, width=width)
        with torch.autocast(device, torch.float16):
            results = [function(*tensors, backend) for function in (compiled, model)]
        torch.testing.assert_close(*results)
        torch.testing.assert_close(*[torch.autograd.grad(y.sum(), tensors) for y in results])


def test_exports():
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return model(*tensors, "split")

    tensors = operands("cpu", grad=False)
    exported = torch.export.export(Model(), tuple(tensors))
    assert "repro.convolution" in exported.graph_module.code
    assert torch.equal(exported.module()(*tensors), model(*tensors, "torch"))


def test_a_tangent_is_refused_and_not_dropped():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        repro.matmul(forward_ad.make_dual(torch.ones(2), torch.ones(2)), torch.ones(2), backend="split")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_cuda_graph_sees_weights_that_changed_in_place(backend):
    x, w, v = operands("cuda", torch.bfloat16, width=40, grad=False)
    model(x, w, v, backend)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(x, w, v, backend)
    for _ in range(2):
        w.copy_(w.roll(1, 0))
        graph.replay()
        assert torch.equal(result, model(x, w, v, "torch"))


@pytest.mark.gpu
@pytest.mark.native
def test_two_streams_at_once():
    x = torch.randint(-1, 2, (2, 32, 16, 32, 64), device="cuda").bfloat16()
    weights = torch.randint(-1, 2, (2, 32, 32, 3, 3, 3), device="cuda").bfloat16()
    torch.cuda.synchronize()
    results = []
    for w in weights:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**7)  # a kernel on another stream would read `late` too early
            late = x + 0
            results.append(repro.conv3d(late, w, padding=1, backend="native"))
    torch.cuda.synchronize()
    for w, result in zip(weights, results, strict=True):
        assert repro.verify(repro.conv3d, result, x, w, padding=1).ok


@pytest.mark.parametrize("backend", BACKENDS)
def test_grad_vmap_and_jacrev(backend, device):
    x, w, v = operands(device, torch.float64, width=3, grad=False)
    for transform in (
        lambda f: torch.func.grad(lambda *args: f(*args).square().sum(), (0, 1, 2))(x, w, v),
        lambda f: torch.func.vmap(f, (0, None, None))(torch.stack([x, x + 1]), w, v),
        lambda f: torch.func.vmap(torch.func.grad(lambda w: f(x, w, v).sum()))(torch.stack([w, -w])),
        lambda f: torch.func.jacrev(lambda *args: f(*args)[0, 0, 0, 0], (0, 1, 2))(x, w, v),
    ):
        got, expected = (transform(functools.partial(model, backend=each)) for each in (backend, "torch"))
        torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_infinite_weight_and_a_bias_that_broadcasts(backend, device):
    ones = functools.partial(torch.ones, device=device)
    weight = torch.tensor([[[torch.inf, 1]]], device=device)
    assert repro.conv_transpose1d(ones(1, 1, 2), weight, backend=backend).tolist() == [
        [[torch.inf, torch.inf, 1]]
    ]
    args = ones(3), ones(2, 3), ones(1, 2)
    try:
        expected = torch.nn.functional.linear(*args)
    except RuntimeError:
        pytest.skip(f"torch {torch.__version__} refuses such a bias")
    assert torch.equal(repro.linear(*args, backend=backend), expected)
