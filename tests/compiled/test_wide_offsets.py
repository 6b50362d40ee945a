"""Generated kernels that would crash past 2^31 get 64-bit offsets before they run."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import flex_attention

import repro
from repro.compiled import templates
from tests.compiled.planting import aten, lowered
from tests.gpu_memory import needs_gpu_memory

pytestmark = pytest.mark.filterwarnings("error::repro.WrongResultWarning")


def lookups(table, at):
    return F.embedding(at, table), table[at] + 1, table.index_select(0, at) * 2


@pytest.mark.parametrize(("rows", "widened"), [(100, False), (1000, True)])
def test_int32_indices_into_a_large_table_are_widened(small_limit, rows, widened):
    indices = []
    table, at = torch.randn(rows, 8), torch.arange(0, rows, 7, dtype=torch.int32)
    with (
        lowered(aten.embedding.default, lambda right, *args: indices.append(args[1]) or right(*args)),
        repro.guard(),
    ):
        got = torch.compile(lookups)(table, at)
    torch.testing.assert_close(got, lookups(table, at))
    assert [x.get_dtype() for x in indices] == [torch.int64 if widened else torch.int32]


def test_every_range_of_a_template_is_widened():
    source = "rows = start + tl.arange(0, BLOCK)[:, None] * tl.arange(0, N)"
    assert (
        templates.widened(source)
        == "rows = start + tl.arange(0, BLOCK).to(tl.int64)[:, None] * tl.arange(0, N).to(tl.int64)"
    )


def randn(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


@pytest.mark.gpu
def test_a_table_past_2_to_the_31():
    needs_gpu_memory(8)
    table = randn(2**21 + 64, 1024)
    at = torch.tensor([0, 2**21 - 1, 2**21 + 63], dtype=torch.int32, device="cuda")
    with repro.guard() as guard:
        torch.testing.assert_close(torch.compile(lookups)(table, at), lookups(table, at.long()))
    assert not guard.unchecked


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 256])
def test_flex_attention_on_views_of_one_large_cache(queries):
    """vllm-project/vllm#50427."""
    needs_gpu_memory(8)
    cache = randn(2**14 + 256, 512, 2, 128)
    k, v = (cache[None, None, :, -1, each] for each in range(2))
    q = randn(1, 1, queries, 128)
    with repro.guard():
        got = torch.compile(flex_attention)(q, k, v)
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float())
    torch.testing.assert_close(got.float(), expected, atol=2e-3, rtol=0.02)


@pytest.mark.gpu
def test_the_gradient_of_flex_attention_with_the_sequence_outermost():
    """pytorch/pytorch#190857."""
    needs_gpu_memory(22)
    k, v = (randn(24000, 700, 128).transpose(0, 1)[:, None].requires_grad_() for _ in range(2))
    q = randn(700, 1, 256, 128).requires_grad_()
    with repro.guard():
        y = torch.compile(flex_attention)(q, k, v)
        got = torch.autograd.grad(y, (q, k, v), y.detach())
    last = [x[-1:].detach().float().requires_grad_() for x in (q, k, v)]
    expected = torch.autograd.grad(F.scaled_dot_product_attention(*last), last, y[-1:].detach().float())
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours[-1:] - theirs).abs().max() < 0.03 * theirs.abs().max()
