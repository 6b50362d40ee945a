"""Attention in slabs, under a small limit, against float64."""

import math
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import repro
from repro import WrongResultWarning, ops
from repro.ops.attention.slabs import unpadded
from repro.oracle import randomness
from repro.oracle.hashing import hashed
from repro.records import Args, Call, signature
from repro.runtime.splitter import Splitter, on_meta
from tests.marks import slow
from tests.ops.test_splits import H100, assert_close, assert_split, copies, guarded, rng, with_gradients  # noqa: F401

aten = torch.ops.aten


def attention_inputs(rng, masked, grouped=True, dtype=None):
    dtype = dtype or rng.choice([torch.float32, torch.float64, torch.bfloat16])
    batch, heads, group = rng.randint(1, 2), rng.randint(1, 2), rng.randint(1, 2) if grouped else 1
    queries, keys = rng.sample([rng.randint(129, 150), rng.randint(20, 70)], 2)
    order = rng.choice([(0, 1, 2, 3), (0, 2, 1, 3)])
    q, k, v = (
        torch.empty_permuted((batch, *sizes, 32), order, dtype=dtype).normal_()
        for sizes in ((heads * group, queries), (heads, keys), (heads, keys))
    )
    mask = None
    if masked:
        shape = [rng.choice([1, n]) for n in (batch, heads * group, queries)]
        mask = torch.randn(*shape, keys, dtype=dtype)
        mask[torch.rand(mask.shape) < 0.3] = -math.inf
        mask[..., : keys // 2] = -math.inf  # so that some blocks, and some causal rows, see nothing
    return q, k, v, mask


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("device", ["cpu"])
def test_attention_on_a_cpu(rng, masked):
    causal = rng.random() < 0.5 and not (masked and torch.__version__ >= "2.14")  # which refuses both at once
    options = {"is_causal": causal, "scale": rng.choice([None, 0.3]), "enable_gqa": True}

    def attend(q, k, v, mask):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, mask, **options)

    q, k, v, mask = attention_inputs(rng, masked, grouped=torch.__version__ >= "2.9")
    assert_split(with_gradients(attend, 3), q, k, v, mask, calls=2, limit=max(q.numel(), k.numel()))


def plain_attention(q, k, v, mask, shift, kept=1):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = q @ k.mT / math.sqrt(q.shape[-1]) + (0 if mask is None else mask)
    if shift is not None:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(shift + 1) > 0, -math.inf)
    return aten._safe_softmax(scores, -1) * kept @ v, scores.logsumexp(-1).nan_to_num(0, 0, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("mask", ["none", "causal", "given", "causal and given"])
@pytest.mark.parametrize("backend", ["FLASH", "EFFICIENT", "CUDNN"])
def test_attention_on_a_gpu(rng, backend, mask):
    if ("given" in mask and backend == "FLASH") or ("and" in mask and backend == "CUDNN"):
        pytest.skip("this kernel takes no such mask")
    dtype = rng.choice([torch.bfloat16, torch.float16, *[torch.float32] * (backend == "EFFICIENT")])
    q, k, v, bias = attention_inputs(rng, "given" in mask, backend != "EFFICIENT", dtype)
    causal, count = "causal" in mask, 3 + (backend == "EFFICIENT" and "given" in mask)
    if causal:  # flash takes only a square, and kernels differ on a query that sees no key
        q, k, v = (x[:, :, : min(q.shape[2], k.shape[2])].repeat(1, 1, 2, 1) for x in (q, k, v))
        bias = None if bias is None else q.new_empty(q.shape[2], q.shape[2]).normal_()

    def attend(q, k, v, bias):
        if q.dtype is torch.float64:
            return plain_attention(q, k, v, bias, 0 if causal else None)[0]
        if causal and bias is not None:
            return fused("efficient", causal)(q, k, v, bias)
        with sdpa_kernel(getattr(SDPBackend, f"{backend}_ATTENTION")):
            grouped = q.shape[1] > k.shape[1]
            return F.scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=grouped)

    assert_split(with_gradients(attend, count), q, k, v, bias, calls=2, limit=max(q.numel(), k.numel()))


@pytest.fixture
def simulated_gpu_kernels():
    """Stand-ins on the CPU for the three CUDA operators, which insist on what their source insists on.

    Their dropout hashes each score's place in one stream of random numbers, which every call moves on.
    """
    stream, nan_at = [0], {64}

    def kept(name, args, offset):
        batch, heads, queries, keys = *args.query.shape[:3], args.key.shape[2]
        step = 32 if "flash" in name else queries * keys
        firsts = offset + step * torch.arange(batch * heads).view(batch, heads, 1, 1)
        places = torch.arange(queries * keys).view(queries, keys) * (2**32 if "flash" in name else 1)
        stream[0] += (batch * heads * step + 3) // 4 * 4 * ("backward" not in name)
        return (hashed(firsts + places, 0) / 2**31 >= args.dropout_p) / (1 - args.dropout_p)

    def forward(name, args, results, shift):
        offset = stream[0]
        factors = kept(name, args, offset) if args.dropout_p else 1
        out, lse = plain_attention(args.query, args.key, args.value, args.get("attn_bias"), shift, factors)
        results[0].copy_(out)
        if results[1].numel():
            unpadded(results[1].fill_(math.inf), args.query.shape[2]).copy_(lse)
        results[6 if "flash" in name else 3 if "efficient" in name else 7].view(torch.int64).fill_(offset)

    def backward(name, args, results, shift):
        q, k, v, grad = args.query, args.key, args.value, args.grad_output
        assert args.logsumexp.is_contiguous() and args.get("max_k") in (None, k.shape[2])
        assert args.logsumexp.shape[2] == q.shape[2] + -q.shape[2] % 32 * ("efficient" in name)
        offset = args.philox_seed.view(torch.int64)[1] if "flash" in name else args.philox_offset
        factors = kept(name, args, int(offset)) if args.dropout_p else 1
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q @ k.mT / math.sqrt(q.shape[-1]) + (
            0 if args.get("attn_bias") is None else args.get("attn_bias")
        )
        if shift is not None:
            scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(shift + 1) > 0, -math.inf)
        weights = (scores - unpadded(args.logsumexp, q.shape[2])[..., None]).exp()
        slopes = weights * (grad @ v.mT * factors - (grad * args.out).sum(-1, keepdim=True))
        of_keys = [slopes.mT @ q / math.sqrt(q.shape[-1]), (weights * factors).mT @ grad]
        of_keys = [x.unflatten(1, (args.key.shape[1], -1)).sum(2) for x in of_keys]
        for result, values in zip(
            results, [slopes @ k / math.sqrt(q.shape[-1]), *of_keys, slopes], strict=False
        ):
            if result is not None:
                result.copy_(values)
        if "cudnn" in name and args.get("attn_bias") is not None and k.shape[2] % 128 in nan_at:
            results[0].fill_(math.nan)  # a simulated #196678

    def kernel_of(name):
        own = signature.of(f"aten.{name}")

        def kernel(*positional, **keywords):
            task = Call(f"aten.{name}", args := own.bind(positional, keywords))
            mask = args.get("attn_bias")
            results = Splitter().allocate(task, on_meta(task))
            if mask is not None and "efficient" in name:
                assert mask.shape[:2] == args.query.shape[:2] and mask.stride(-1) == 1
                assert not any(step % 8 for step in mask.stride()[:-1]) and mask.data_ptr() % 16 == 0
            shift = (args.key.shape[2] - args.query.shape[2]) * ("flash" in name) if args.is_causal else None
            (backward if "backward" in name else forward)(name, args, results, shift)
            return tuple(results)

        return kernel

    library = torch.library.Library("aten", "IMPL")
    for backend in ("flash", "efficient", "cudnn"):
        for way in ("", "_backward"):
            name = f"_scaled_dot_product_{backend}_attention{way}"
            library.impl(name, kernel_of(name), "CPU")
    yield nan_at
    library._destroy()


def fused(backend, causal, dropout=0.0):
    def attend(q, k, v, mask):
        if backend == "flash":
            return aten._scaled_dot_product_flash_attention(q, k, v, dropout, causal)[0]
        if backend == "efficient" and mask is not None:
            mask = F.pad(mask, (0, -k.shape[2] % 16))[..., : k.shape[2]].expand(*q.shape[:3], -1)
        return getattr(aten, f"_scaled_dot_product_{backend}_attention")(
            q, k, v, mask, True, dropout, causal
        )[0]

    return attend


@pytest.mark.parametrize("backend", [slow("flash"), "efficient", slow("cudnn")])
def test_the_gpu_attention_operators_on_simulated_kernels(simulated_gpu_kernels, backend):
    for seed in range(2):
        torch.manual_seed(seed)
        rng, causal = random.Random(seed), bool(seed)
        args = attention_inputs(rng, backend != "flash", backend != "efficient", torch.float32)
        shift = (args[1].shape[2] - args[0].shape[2]) * (backend == "flash") if causal else None
        count, limit = 3 + (backend == "efficient"), max(x.numel() for x in args[:2])
        got, split = guarded(with_gradients(fused(backend, causal), count), *copies(args), limit=limit)
        plain = with_gradients(lambda *args, shift=shift: plain_attention(*args, shift)[0], count)
        assert len(split) == 2
        assert_close(got, plain(*copies(args, wide=True)))


@pytest.mark.parametrize("keys", [192, 100])
def test_a_simulated_nan_gradient_is_mended_by_its_rule_or_else_by_verify(simulated_gpu_kernels, keys):
    simulated_gpu_kernels.add(100)
    args = [*torch.randn(3, 1, 1, keys, 8), torch.zeros(1, 1, keys, keys)]
    expected = with_gradients(lambda *args: plain_attention(*args, None)[0], 3)(*copies(args, wide=True))
    run = with_gradients(fused("cudnn", False), 3)
    assert run(*copies(args))[1].isnan().all()
    with ops.override(stack=H100), repro.guard(verify=keys == 100) as guard, warnings.catch_warnings():
        warnings.simplefilter("ignore", WrongResultWarning)
        for _ in range(2):
            assert_close(run(*copies(args)), expected)
    assert [each.rule for each in guard.reroutes] == ["verify" if keys == 100 else "attention-half-tile"]


def test_a_broadcast_mask_is_not_large(simulated_gpu_kernels):
    q, mask = torch.randn(1, 2, 64, 8), torch.zeros(64).expand(1, 2, 64, 64)
    assert not guarded(aten._scaled_dot_product_efficient_attention, q, q, q, mask, True)[1]


@pytest.fixture
def kernels(request, device):
    """The GPU's, or their stand-ins. It gives the dtype."""
    torch.manual_seed(0)
    if device == "cpu":
        request.getfixturevalue("simulated_gpu_kernels")
    with torch.device(device):
        yield torch.float32 if device == "cpu" else torch.bfloat16


def rules_of(function, limit=2**31):
    with ops.override(limit=limit, stack=H100), repro.guard() as guard:
        return function(), {each.rule for each in guard.reroutes}


@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
@pytest.mark.parametrize(
    ("limit", "causal", "masked"),
    [(2**16, False, False), (2**14, True, False), (2**14, True, True), (2**15, False, True)],
)
def test_both_passes_drop_the_same_scores(kernels, backend, limit, causal, masked):
    """With the identity for values, the result shows which scores were dropped."""
    if masked and (backend == "flash" or (causal and backend == "cudnn")):
        pytest.skip("this kernel takes no such mask")
    q, k = torch.randn(3, 4, 320, 64, dtype=kernels) / 2, torch.randn(3, 4, 64, 64, dtype=kernels)
    q = q[:, :, :64] if causal and backend == "flash" else q
    v = torch.eye(64, dtype=kernels).repeat(3, 4, 1, 1)
    mask = torch.randn(1, 1, q.shape[2], 64, dtype=kernels) if masked else None
    got, split = guarded(
        with_gradients(fused(backend, causal, 0.25), 3), *copies([q, k, v, mask]), limit=limit
    )
    kept, shift = (got[0] != 0).double() / 0.75, 0 if causal else None
    plain = with_gradients(lambda *args: plain_attention(*args, shift, kept)[0], 3)
    assert (
        sum("attention" in call for call in split) == 2
        and 0.72 < (kept[:, :, 63:] > 0).double().mean() < 0.78
    )
    assert len({tuple(rows.flatten().tolist()) for rows in kept[:, :, 32:64].flatten(0, 1)}) == 12
    assert_close(got, plain(*copies([q, k, v, mask], wide=True)))


def test_only_the_gradient_of_flash_attention_is_split_for_its_workspace(kernels):
    q, k, v = torch.randn(3, 6, 2, 9, 8, dtype=kernels)

    def both_passes():
        leaves = [x.clone().requires_grad_() for x in (q, k, v)]
        out = fused("flash", False, 0.25)(*leaves, None)
        return out, leaves

    out, leaves = both_passes()
    expected = torch.autograd.grad(out, leaves, q, retain_graph=True)
    got, rules = rules_of(lambda: torch.autograd.grad(out, leaves, q), limit=2**14)
    assert rules == {"attention-workspace"}
    assert_close(got, expected)


@pytest.mark.parametrize("dropout", [0.0, 0.25])
def test_a_gradient_for_the_mask_alone(kernels, dropout):
    q, k = torch.randn(2, 1, 2, 64, 64, dtype=kernels)
    v, mask = (
        torch.eye(64, dtype=kernels).repeat(1, 2, 1, 1),
        torch.randn(1, 2, 64, 64, dtype=kernels).requires_grad_(),
    )
    with ops.override(stack=H100):
        with repro.guard() as guard:  # which has ended before the backward pass
            out = aten._scaled_dot_product_efficient_attention(q, k, v, mask, False, dropout)[0]
        [got] = torch.autograd.grad(out, mask, q)
    wide = mask.detach().double().requires_grad_()
    right = plain_attention(q.double(), k.double(), v.double(), wide, None, (out != 0) / (1 - dropout))[0]
    assert {each.rule for each in guard.reroutes} == {"attention-mask-gradient"}
    assert_close(got, torch.autograd.grad(right, wide, q.double())[0])


@pytest.mark.parametrize(
    ("queries", "keys", "masked"), [(289, 289, True), (65, 128, True), (33, 96, False), (1, 64, False)]
)
def test_a_last_query_with_keys_that_the_heads_share(kernels, queries, keys, masked):
    q = torch.randn(1, 8, queries, 256, dtype=kernels)
    k, v = torch.randn(2, 1, 1, keys, 256, dtype=kernels).expand(2, 1, 8, keys, 256)
    mask = (
        torch.randn(queries, keys + -keys % 16, dtype=kernels)[:, :keys].expand(1, 8, -1, -1)
        if masked
        else None
    )
    attend = aten._scaled_dot_product_efficient_attention
    got, rules = rules_of(lambda: attend(q, k, v, mask, False, 0.0, not masked)[0])
    assert rules == {"attention-shared-keys"}
    assert_close(got, plain_attention(q.double(), k.double(), v.double(), mask, None if masked else 0)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_drops_the_same_scores_again(reentrant):
    q, k, v = (
        torch.randn(3, 2, 256, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3)
    )

    def both_passes():
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            out = checkpoint(F.scaled_dot_product_attention, q, k, v, None, 0.5, use_reentrant=reentrant)
            out.backward(q.detach())
        return Args(out=out.detach(), grad_output=q.detach(), key=k.detach(), value=v.detach())

    args, rules = rules_of(both_passes, limit=2**18)
    assert rules == {"attention-dropout"} and randomness.check_same_dropout(args, v.grad).ok
    assert not randomness.check_same_dropout(args.but(out=both_passes().out), v.grad / 2).ok
