"""Every native operator with tensors that share their memory with a ``_lazy_clone()``."""

import pytest
import torch

pytestmark = pytest.mark.native

ops = torch.ops.repro_native
is_shared = torch._C._is_cow_tensor
X, ONE = (2, 8, 6), [1]


def convolution(which):
    def arguments(read, written):
        x, w, y = ((written if i == (2, 0, 1)[which] else read)(*s) for i, s in enumerate([X, (8, 8, 3), X]))
        return x, w, y, None if which == 2 else read(8), which, ONE, ONE, ONE, 1, False, -1

    return arguments


# For each operator, functions that make its arguments from makers of the tensors that it reads and writes.
CALLS = {
    "conv": [convolution(which) for which in range(3)],
    "gemm": [lambda r, w: (r(4, 5), r(5, 6), r(6), w(4, 6), False, -1)],
    "copy": [lambda r, w: (r(4, 5).T, w(5, 4))],
    "cast": [lambda r, w: (r(5), w(4, 5)), lambda r, w: (r(5), w(4, 5, dtype=torch.half))],
    "arithmetic": [
        lambda r, w: ("add", r(4, 5), r(5), w(4, 5)),
        lambda r, w: ("mul", x := w(4, 5), r(5), x),
        lambda r, w: ("mul", r(4, 5), r(5), w(4, 5, dtype=torch.double)),
    ],
    "lines": [
        lambda r, w: ("layer_norm", r(4, 8, 1), None, r(8), r(8), w(4), w(4), 0.1, w(4, 8, 1)),
        lambda r, w: ("layer_norm", r(4, 8, 1), r(4, 8, 1), r(8), None, r(4), r(4), 0.1, w(4, 8, 1)),
    ],
    "norm": [
        lambda r, w: (r(*X), 0, r(8), r(8), w(8), w(8), True, 0.1, 0.1, w(*X), w(8), w(8)),
        lambda r, w: (x := w(*X), 0, r(8), r(8), r(8), r(8), False, 0.1, 0.1, x, w(8), w(8)),
    ],
    "norm_backward": [lambda r, w: (r(*X), r(*X), 0, r(8), r(8), r(8), True, w(*X), w(8), w(8))],
    "vector_norm": [lambda r, w: (r(*X), 1, False, w(2, 1, 6))],
    "pad": [lambda r, w: (r(*X), [1, 1], "reflect", 0.0, w(2, 8, 8))],
    "pad_backward": [
        lambda r, w: (r(2, 8, 8), [1, 1], "constant", w(*X)),
        lambda r, w: (r(2, 8, 8), [1, 1], "reflect", w(*X)),
    ],
    "interpolate": [lambda r, w: (r(*X), "linear", False, [], w(2, 8, 9))],
    "interpolate_backward": [lambda r, w: (r(2, 8, 9), "linear", False, [], w(*X))],
    "softmax_step": [lambda r, w: (r(3, 8), 8, None, w(3, 8, dtype=torch.half), w(3), w(3), w(3, 4))],
}


def test_every_operator_is_listed():
    names = {name.partition("::") for name in torch._C._dispatch_get_all_op_names()}
    assert {name for library, _, name in names if library == "repro_native"} == set(CALLS)


def run(name, arguments, device, lazily):
    """The tensors that it read and those that it wrote, each with its clone and its earlier values."""
    torch.manual_seed(0)
    read, written = [], []

    def maker(made):
        def make(*shape, dtype=torch.float32):
            x = torch.rand(shape, dtype=dtype, device=device)
            made.append((x, x._lazy_clone() if lazily else None, x.clone()))
            return x

        return make

    getattr(ops, name)(*arguments(maker(read), maker(written)))
    return read, written


@pytest.mark.parametrize("name", CALLS)
def test_only_what_is_written_is_copied(device, name):
    for arguments in CALLS[name]:
        (read, written), (_, expected) = (run(name, arguments, device, lazily) for lazily in (True, False))
        assert all(is_shared(x) and is_shared(clone) for x, clone, _ in read)
        assert all(torch.equal(clone, before) for _, clone, before in read + written)
        assert all(torch.equal(ours[0], plain[0]) for ours, plain in zip(written, expected, strict=True))


def test_a_tensor_and_its_lazy_clone_in_one_call(device):
    x = torch.randn(40, 40, device=device)
    before, out = x.clone(), x._lazy_clone()
    ops.copy(x.T, out)
    assert torch.equal(out, before.T)
    ops.arithmetic("sub", out := x._lazy_clone(), x.T, out)
    assert torch.equal(out, before - before.T)
    ops.gemm(x, torch.eye(40, device=device).flip(0), None, out := x._lazy_clone(), False, 0)
    assert torch.equal(out, before.flip(1))
    assert torch.equal(x, before) and is_shared(x)


def test_an_input_that_is_a_view_of_the_written_storage_moves_with_it(device):
    """As the last owner of its memory a storage keeps it, and else it gets a copy."""
    for keeps_clone in (False, True):
        x = torch.randn(2, 40, device=device)
        before, clones = x.clone(), [x._lazy_clone()]
        if not keeps_clone:
            clones.clear()
        ops.arithmetic("add", x[0], x[1], x[0])
        assert torch.equal(x[0], before.sum(0)) and all(torch.equal(clone, before) for clone in clones)
