"""Launches of Triton kernels, right and wrong. As a script it audits them all on the given device."""

import json
import sys
import tempfile
import warnings

import torch

import repro

if __name__ == "__main__":
    assert "triton" not in sys.modules
    repro.audit(tempfile.gettempdir()).remove()  # so that Triton is imported after the first audit

import triton
import triton.language as tl

FACTOR = tl.constexpr(2)


@triton.jit
def call(x):
    return x * FACTOR


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, call(tl.load(x + at, at < n)), at < n)


@triton.jit
def add_up(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(out, tl.sum(tl.load(x + at, at < n, 0)))


@triton.jit
def noise(out, key, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), tl.rand(key, tl.arange(0, BLOCK)))


@triton.jit
def put(x, places, cache, BLOCK: tl.constexpr):
    tl.store(cache + tl.load(places + tl.arange(0, BLOCK)), tl.load(x + tl.arange(0, BLOCK)))


@triton.jit
def through_table(table, BLOCK: tl.constexpr):
    at = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at) * 2)


def _once(call, quantiles):
    call()
    return [1.0] * 3


configs = [triton.Config({"BLOCK": size}) for size in (64, 128)]
tuned = triton.autotune(configs, ["n"], do_bench=_once)(
    triton.heuristics({"n": lambda a: len(a["x"])})(double)
)


def right(x):
    out = torch.empty_like(x)
    double[(triton.cdiv(len(x), 64),)](x, out, len(x), BLOCK=64)
    assert torch.equal(out, 2 * x)


def no_tail(x):
    out = torch.empty_like(x)
    double[(len(x) // 64,)](x, out, len(x), BLOCK=64)
    return out


def tuned_with_no_tail(x):
    out = x.new_empty(x.shape)
    tuned[lambda meta: (len(x) // meta["BLOCK"],)](x, out=out)
    return out


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return no_tail(grad)


def in_a_backward_pass(x):
    Doubling.apply(x.clone().requires_grad_()).backward(x)


@torch.library.triton_op("launched::double", mutates_args=())
def operator(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    kernel = torch.library.wrap_triton(double) if x.is_cuda else double  # it refuses an interpreted one
    kernel[(len(x) // 64,)](x, out, len(x), BLOCK=64)
    return out


def in_an_operator(x):
    operator(x)


def unsteady(x):
    """The grid stands for a race: each launch covers less."""
    blocks = iter([4, 3, 2, 1])
    double[lambda meta: (next(blocks),)](x, torch.zeros_like(x), len(x), BLOCK=64)


def in_place(x):
    y = x.clone()
    double[(4,)](y, y, len(y), BLOCK=64)
    assert torch.equal(y, 2 * x)


def atomics(x):
    total = x.new_zeros(())
    add_up[(4,)](x, total, len(x), BLOCK=64)
    torch.testing.assert_close(total, x.sum(), rtol=1e-4, atol=1e-4)


def seeded(x):
    out = torch.empty_like(x)
    noise[(1,)](out, 5, BLOCK=64)


def part_of_a_cache(x):
    cache = torch.zeros_like(x)
    double[(1,)](x, cache, 10, BLOCK=64)


def part_by_indices(x):
    cache = torch.empty_like(x)
    put[(1,)](x, torch.arange(64, device=x.device), cache, BLOCK=64)


def in_two_steps(x):
    out = torch.empty_like(x)
    double[(1,)](x, out, 64, BLOCK=64)
    out[64:] = 0


def addresses(x):
    y = x.clone()
    through_table[(1,)](torch.tensor([y.data_ptr()], device=x.device), BLOCK=64)
    assert torch.equal(y[:64], 2 * x[:64])


def captured(x):
    right(x[:-1])  # Triton cannot load a kernel during a capture
    out = torch.empty_like(x)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        double[(4,)](x, out, len(x) - 1, BLOCK=64)


def compiled(x):
    torch.compile(lambda x: x.sin() * 2)(x)


UNWRITTEN, STEADY = 'wrong: it fails the test "every output written"', "these tests: the same result twice."
EXPECTED = {
    right: "the same result twice, all of out written",
    no_tail: UNWRITTEN,
    tuned_with_no_tail: UNWRITTEN,
    in_a_backward_pass: UNWRITTEN,
    in_an_operator: UNWRITTEN,
    unsteady: 'wrong: it fails the test "the same result twice"',
    in_place: STEADY,
    atomics: STEADY,
    seeded: "may be random",
    part_of_a_cache: STEADY,
    part_by_indices: STEADY,
    in_two_steps: STEADY,
    addresses: "may change other state",
}


def surprises(device):
    """What the audit says of each function, where that is not what it should say."""
    found, x = {}, torch.randn(200, generator=torch.Generator().manual_seed(0)).to(device)
    on_gpu = {captured: "a CUDA graph was captured", compiled: None} if device == "cuda" else {}
    for function, expected in (EXPECTED | on_gpu).items():
        try:
            with tempfile.TemporaryDirectory() as folder, repro.audit(folder) as audit:
                audit.tries = int(function is tuned_with_no_tail)
                function(x)
        except Exception as error:
            found[function.__name__] = repr(error)
            continue
        said = [f"wrong: {each.evidence}" for each in audit.findings]
        said += [f"{each.reason}." for each in audit.unchecked if "in Triton" in each.call]
        said += [f"no script: {each.evidence}" for each in audit.findings if not each.script]
        if function is tuned_with_no_tail and "cannot tell: the fault" in (audit.findings[0].script or ""):
            said.append(f"its script does not show the fault: {audit.findings[0].script}")
        said = said[function is captured :]
        if (len(said) != 1 or expected not in said[0]) if expected else said:
            found[function.__name__] = said
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(surprises(sys.argv[1]), indent=1))
