"""Simulated faults in Inductor's lowerings."""

import contextlib
from unittest import mock

import torch
from torch._inductor import ir, lowering
from torch._inductor.codegen.wrapper import PythonWrapperCodegen

aten = torch.ops.aten


@contextlib.contextmanager
def lowered(operator, wrong, cached=False):
    """``wrong(right, *args)`` lowers the operator. The caches know nothing of that, so they are off."""
    right = lowering.lowerings[operator]
    caches = (
        torch._inductor.config.patch(fx_graph_cache=cached),
        torch._functorch.config.patch(enable_autograd_cache=cached),
    )
    with (
        mock.patch.dict(
            lowering.lowerings, {operator: lambda *args, **kwargs: wrong(right, *args, **kwargs)}
        ),
        caches[0],
        caches[1],
    ):
        yield


@contextlib.contextmanager
def parts_beside_their_cat():
    """As in pytorch/pytorch#193061: a part gets flat memory of its own, and is missing from the cat."""

    def allocate(code, buffer, right=PythonWrapperCodegen.codegen_allocation):
        right(code, buffer)
        if isinstance(buffer.get_output_spec(), ir.NonOwningLayout):
            code.writeline("{0} = {0}.fill_(7).flatten().clone()".format(buffer.get_name()))

    with (
        mock.patch.object(PythonWrapperCodegen, "codegen_allocation", allocate),
        lowered(aten.cat.default, lambda right, *args: right(*args)),
    ):
        yield


def scaled(operator, factor=1.1, **options):
    return lowered(
        operator, lambda right, *args, **kwargs: lowering.mul(right(*args, **kwargs), factor), **options
    )


def wrong_from(operator, row):
    """Its result is 0 from that row on."""

    def wrong(right, *args):
        result = right(*args)
        rows = lowering.iota(
            result.get_size()[0],
            start=0,
            step=1,
            dtype=torch.int64,
            device=result.get_device(),
            requires_grad=False,
        )
        return lowering.mul(result, lowering.unsqueeze(lowering.lowerings[aten.lt.Scalar](rows, row), 1))

    return lowered(operator, wrong)
