"""What convolutions and matmuls share: exact inputs, and a check of every element as a sum of products."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_map_only
from repro.oracle import CannotCheck, Check, checks, inputs
from repro.oracle.bounds import Precision
from repro.oracle.contraction import Contraction
from repro.oracle.interpreter import Interpreter
from repro.records import Args, Call, TensorSpec
from repro.runtime.operation import Operation, Task

_CPU_ELEMENTS = 2**16  # a call with no larger tensor is checked on the CPU


class SumOfProducts(Operation):
    family: str  # "conv" or "matmul", as torch's precision settings name it

    def contraction(self, task: Task) -> Contraction:
        raise NotImplementedError

    def _sums(self, task: Task) -> Contraction:
        if (dtype := task.args.input.dtype) not in checks.FLOATS:
            expected = "expected float16, bfloat16, float32 or float64"
            raise CannotCheck(f"cannot check {self.family} in {dtype}: {expected}")
        return self.contraction(task)

    def check(self, task: Task, outputs: Sequence[Any], precision: Precision | None = None) -> Check:
        result = outputs[0]
        precision = precision or Precision.allowed(self.family, result.device)
        args = task.args.but(out=None)
        if result.device == args.input.device and all(
            x.numel() <= _CPU_ELEMENTS for x in (result, *args.values()) if isinstance(x, Tensor)
        ):
            args, result = Args(tree_map_only(Tensor, Tensor.cpu, dict(args))), result.cpu()
        sums = self._sums(Task(task.name, args))
        check = checks.check_rounded(sums, result, precision)
        if check.ok or result.is_cuda:
            return check
        with Interpreter():  # the fault may be in another of torch's kernels, which the check has used
            return checks.check_rounded(sums, result, precision)

    def check_own_inputs(self, task: Task, outputs: Sequence[Any], quick: bool = False) -> Check:
        if any(task.args.get(name) for name in ("alpha", "beta", "activation")) or task.args.alpha == 0:
            return self.check(task, outputs)
        return checks.check_exact(self._sums(task), outputs[0], stop_early=quick)

    def proves_nothing(self, task: Task, blank: set[str], blank_result: bool) -> bool:
        return bool(blank - {"bias", self.gradient_of(task)})

    def inputs(self, call: Call, device: torch.device, seed: int, near: Mapping[str, Any]) -> Args:
        args = Args(tree_map_only(TensorSpec, lambda spec: inputs.allocate(spec, device), dict(call.args)))
        task = Task(call.op, args)
        if name := self.gradient_of(task):
            inputs.distinct(args[name]).zero_()
        inputs.fill_exact(self._sums(task), args.bias, 8 * seed)
        return args
