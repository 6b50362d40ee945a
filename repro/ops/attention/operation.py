"""The attention operators in the table."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from repro.ops.attention import rules
from repro.ops.attention.rules import CPU, CUDNN, EFFICIENT, FLASH
from repro.ops.attention.slabs import MASK_ALIGNMENT, Slabs, unpadded
from repro.ops.attention.wide import LSE_ALIGNMENT, WideAttention
from repro.oracle import Check, judging, randomness
from repro.records import Args, Call, Flags, TensorSpec
from repro.records.sketch import Sketch
from repro.runtime import signature
from repro.runtime.checking import subject_of
from repro.runtime.operation import Declined, Draw, Task, register
from repro.runtime.split import Kernel, split


def _forward(task: Task, **changes: Any) -> Task:
    """The call that a backward call is the gradient of."""
    name, args = task.name.removesuffix("_backward"), task.args.but(compute_log_sumexp=True, **changes)
    return Task(name, Args({each: args[each] for each in signature.of(name).names if each in args}))


class Attention(WideAttention):
    operators = tuple(
        f"aten::{name}{way}" for name in (FLASH, EFFICIENT, CUDNN, CPU) for way in ("", "_backward")
    )
    small_rules = rules.RULES

    def __init__(self) -> None:
        super().__init__()
        self.overloads, self.names = (
            [name for name in names if "quantized" not in name] for names in (self.overloads, self.names)
        )

    def is_large(self, call: Call, flags: Flags, limit: int) -> bool:
        if len(call.args.query.shape) != 4:
            return any(spec.span >= limit - 1 for _, spec in call.tensors())
        return rules.is_large(call.args, limit)

    def result_elements(self, task: Task) -> int:
        return rules.result_elements(task.args)

    def gradient_calls(self, call: Call) -> Sequence[Call]:
        args = call.args
        if call.grad_output or len(args.query.shape) != 4:
            return ()
        saved = TensorSpec.dense((int(args.get("compute_log_sumexp", True)),), "float32")
        wanted = (True,) * 4 if EFFICIENT in call.op else None
        return [Call.of(f"{call.op}_backward", **args.but(logsumexp=saved, grad_input_mask=wanted))]

    def split(self, task: Task) -> Any:
        args = task.args
        if args.return_debug_mask or args.cum_seq_q is not None or args.query.dim() != 4:
            raise Declined("attention with a debug mask or ragged sequences cannot be split")
        if args.dropout_p and CPU in task.name:
            raise Declined
        if args.logsumexp is not None and not args.logsumexp.numel():  # dropout has no part in it
            task = Task(task.name, args.but(logsumexp=self.split(_forward(task, dropout_p=0.0))[1]))
        blanks, slabs = self.on_meta(task), Slabs(task, Kernel())
        results = self.allocate(task, blanks)
        if slabs.backward:
            if slabs.mask_gradient:  # its rows are padded
                results[3] = args.query.new_empty_strided(blanks[3].shape, blanks[3].stride())
            split(slabs.axes(), slabs.kernel, results)
            return tuple(results)
        results[1] = results[1].to(torch.promote_types(args.query.dtype, torch.float32)).fill_(math.inf)
        split(slabs.axes(), slabs.kernel, self.comparable(task, results))
        # The random state is the kernel's to place, on the host or the device.
        pairs = zip(results, slabs.first_results or results, strict=True)
        return tuple(own if isinstance(own, Tensor) else result for result, own in pairs)

    def why_unchecked(self, task: Task) -> str | None:
        if task.args.dropout_p:
            return "its result is random"
        return None if task.args.query.dim() == 4 else "its sequences are ragged"

    def check_own_inputs(self, task: Task, outputs: Sequence[Any], quick: bool = False) -> Check:
        if task.args.dropout_p and "grad_output" in task.args:
            return randomness.check_same_dropout(task.args, outputs[2])
        return super().check_own_inputs(task, outputs, quick)

    def comparable(self, task: Task, outputs: Sequence[Any]) -> Sequence[Any]:
        if "grad_output" in task.args:
            return outputs
        wanted = task.args.get("compute_log_sumexp", True)
        return [outputs[0], unpadded(outputs[1], task.args.query.shape[2]) if wanted else None]

    def roundings(self, task: Task) -> float:
        return 4

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch = self.sketch(draw, like, gpu, rank=4)
        if CPU not in sketch.op:
            floats = {"bfloat16": 1, "float16": 1, "float32": EFFICIENT in sketch.op}
            sketch = replace(sketch, dtype=draw.pick("attention dtype", floats))
        masks = FLASH not in sketch.op or CPU in sketch.op
        layout = sketch.layout if sketch.layout == "channels-last" else "contiguous"  # kernels want alignment
        return replace(sketch, layout=layout).with_options(
            depth=draw.pick("depth", {8: 1, 32: 1, 64: 2 * gpu, 128: gpu}),
            group=draw.pick("group", {1: 2, 2: gpu and EFFICIENT not in sketch.op}),
            mask=draw.pick("mask", {"none": 2, "causal": 2, "shared": masks, "full": masks}),
            scale=draw.pick("scale", {None: 3, 0.25: 1}),
        )

    def size_names(self, sketch: Sketch) -> Sequence[str]:
        return "batch", "key heads", "queries - 1", "keys - 1"

    def example(self, sketch: Sketch) -> Args:
        (batch, shared, queries, keys), options, name = sketch.sizes, sketch.options, sketch.op
        heads, queries, keys = shared * options.group, queries + 1, keys + 1
        order = (0, 2, 1, 3) if sketch.layout == "channels-last" else None
        query, key = (
            TensorSpec.dense((batch, *sizes, options.depth), sketch.dtype, order)
            for sizes in ((heads, queries), (shared, keys))
        )
        mask = None
        if options.mask in ("shared", "full"):
            steps = TensorSpec.dense((batch, heads, queries, keys + -keys % MASK_ALIGNMENT), "").strides
            steps = steps if options.mask == "full" else (0, 0, *steps[2:])
            mask = TensorSpec((batch, heads, queries, keys), steps, sketch.dtype)
        rows: tuple[int, ...] = (batch, heads, queries + -queries % LSE_ALIGNMENT * (EFFICIENT in name))
        rows += (1,) * (CUDNN in name)
        # The efficient kernel takes the saved result to be laid out as its forward pass leaves it.
        out = TensorSpec.dense(query.shape, sketch.dtype, (0, 2, 1, 3)) if EFFICIENT in name else query
        state = TensorSpec.dense((2,), "uint64") if FLASH in name else TensorSpec.dense((), "int64")
        args = Args(grad_output=query, query=query, key=key, value=key, out=out, scale=options.scale)
        args |= {
            "attn_mask": mask,
            "attn_bias": mask,
            "is_causal": options.mask == "causal",
            "dropout_p": 0.0,
        }
        args |= {"logsumexp": TensorSpec.dense(rows, "float64" if sketch.dtype == "float64" else "float32")}
        args |= {"philox_seed": state, "philox_offset": state, "max_q": queries, "max_k": keys}
        args |= {"compute_log_sumexp": True, "grad_input_mask": (True, True, True, options.mask == "full")}
        return Args({each: args[each] for each in signature.of(name).names if each in args})

    def prepare(self, task: Task, seed: int) -> None:
        if "grad_output" in (args := task.args) and not args.dropout_p:
            forward, saved = _forward(task), [args.out, args.logsumexp.fill_(math.inf)]
            judging.overwrite(subject_of(self, forward, self.comparable(forward, saved)))

    def after_forward(self, task: Task, run: Callable[[Task], Any]) -> Args:
        if "grad_output" not in task.args or not task.args.dropout_p:
            return task.args
        out, logsumexp, *rest = run(_forward(task))
        seed, offset = rest[:2] if EFFICIENT in task.name else rest[4:6]
        return task.args.but(out=out, logsumexp=logsumexp, philox_seed=seed, philox_offset=offset)

    def cost(self, call: Call, gpu: bool) -> float:
        return 4.0 * call.args.query.numel * call.args.key.shape[2] * max(64 / call.args.query.shape[3], 1)


register(Attention())
