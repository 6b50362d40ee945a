"""The oracle's checks of described calls, through the table of operations."""

import torch

import repro.ops  # noqa: F401
from repro.oracle.bounds import FULL, TF32
from repro.records import Args
from repro.runtime.operation import Task, operation_for


def Operands(input, weight=None, bias=None, grad_output=None):
    return Args(input=input, weight=weight, bias=bias, grad_output=grad_output)


def _task(call, operands):
    return Task(call.op, call.args.but(**operands))


def exact_inputs(call, device, seed=0):
    args = operation_for(call.op).inputs(call, torch.device(device), seed, {})
    return Operands(args.input, args.weight, args.bias, args.grad_output)


def check_exact(call, operands, result):
    return operation_for(call.op).check_own_inputs(_task(call, operands), [result])


def check_rounded(call, operands, result, tf32=False):
    return operation_for(call.op).check(_task(call, operands), [result], TF32 if tf32 else FULL)
