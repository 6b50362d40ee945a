"""The oracle's checks of convolutions, matmuls and permutes, which these tests describe as files do."""

import dataclasses

import torch

from repro.oracle import checking, samples
from repro.oracle.bounds import FULL, TF32
from repro.records import Args, Call
from repro.records.contractions import Product


def Operands(input, weight=None, bias=None, grad_output=None):
    return Args(input=input, weight=weight, bias=bias, grad_output=grad_output)


def _call(stored, operands):
    return Call(*dataclasses.replace(stored, **operands).unpacked())


def exact_inputs(stored, device, seed=0):
    call = samples.sample(_call(stored, {}), torch.device(device), seed, {})
    if stored.op == "matmul":
        return Operands(*Product.of(call.op, call.args)[:3])
    return Operands(*map(call.args.get, ("input", "weight", "bias", "grad_output")))


def check_exact(stored, operands, result):
    return checking.check_sample(_call(stored, operands), [result])


def check_rounded(stored, operands, result, tf32=False):
    return checking.check_sums(_call(stored, operands), result, TF32 if tf32 else FULL)
