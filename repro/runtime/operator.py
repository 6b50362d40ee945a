"""An operation that is made from torch operators, whose schemas describe their calls."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.oracle import CannotCheck, Check, inputs, judging
from repro.oracle.interpreter import family
from repro.records import Args, Call, Flags, TensorSpec
from repro.records.sketch import CPU_DTYPES, GPU_DTYPES, SIZES, Sketch
from repro.runtime import native, overlap, signature
from repro.runtime.checking import subject_of
from repro.runtime.labels import Cut
from repro.runtime.operation import Declined, Description, Draw, Operation, Task
from repro.runtime.rules import Rule
from repro.runtime.settings import overrides
from repro.runtime.split import SLAB_BYTES, Axes, Kernel, slab_bytes, split

_PARAMETERS = {"weight", "bias", "running_mean", "running_var", "mean", "rstd"}


class Operator(Operation):
    """Give ``operators`` and ``cut``, and large calls are split. All else is optional.

    ``cut`` and ``result_elements`` also get descriptions, in which a tensor is a ``TensorSpec``.
    """

    operators: Sequence[str] = ()  # such as "aten::cumsum"; in-place and ``out=`` forms come with it
    safe = False  # the sweep finds torch's kernel right at any size, so it is never split for its size
    small_rules: Sequence[Rule] = ()
    meta_strides = False  # its meta kernel gives the very strides of torch's results

    def __init__(self) -> None:
        forms = [form.operator.name() for each in self.operators for form in signature.forms_of(each)]
        if missing := [
            each for each in self.operators if "aten::" not in each and not signature.forms_of(each)
        ]:
            raise ValueError(f"torch has no operator {missing[0]}; expected a name such as 'mylib::scale'")
        self.overloads = [name for name in forms if not _is_composite(name)]
        self.names = [signature.name_of(name) for name in forms]
        drawn = type(self).draw is not Operation.draw
        self._drawn = {
            each.removeprefix("aten::").replace("::", "."): signature.name_of(each)
            for each in self.operators
            if drawn and signature.forms_of(each)
        }
        self.signatures = list(self._drawn)
        reason = "a tensor of this call spans 2^31 elements or more, where its kernel is not known to be safe"
        size = Rule(f"{type(self).__name__.lower()}-size", reason, self.is_large)
        self.rules = [*self.small_rules, *([] if self.safe else [size])]

    # What a subclass says.

    def cut(self, task: Task) -> Cut | None:
        """Along which axes the operator's own kernel can run on slabs."""
        return None

    def axes(self, task: Task) -> Axes | None:
        """The same, where labels cannot say it."""
        cut = self.cut(task)
        return cut.axes(task.args) if cut else None

    def formula(self, task: Task, kernel: Kernel) -> Axes | None:
        """The same in plain arithmetic, cut anywhere, for rows too long for a slab. No check uses it."""
        return None

    def miniature(self, task: Task) -> Args | None:
        """A tiny call that shows the dtypes and layouts of torch's results, where its meta kernel may not."""
        return None

    def reference(self, task: Task) -> Any:
        """The result for float64 tensors on the CPU, where the oracle has no definition of the operator."""
        own = signature.of(task.name)
        return own.functional(task.args) if own.functional else self.outputs(task, own(task.args))

    def reference_needs_cpu(self, task: Task) -> bool:
        """If not, the reference runs on the device of the call."""
        return not task.name.startswith("aten.")

    def temporaries(self, task: Task) -> float:
        """The largest tensor that the reference makes, relative to the call's largest."""
        return 1

    def result_elements(self, task: Task) -> int:
        """Of the largest result, where that can exceed every argument."""
        cut = self.cut(task)
        extents = cut.extents(task.args) if cut else {}
        results = cut.results if cut else ()
        return max((math.prod(extents.get(axis, 1) for axis in each or ()) for each in results), default=0)

    def roundings(self, task: Task) -> float:
        """How often a fair kernel rounds one value to the result's dtype. 0 if it only moves values."""
        return 2

    def comparable(self, task: Task, outputs: Sequence[Any]) -> Sequence[Any]:
        """Views of the outputs' defined values. None stands for one that holds none."""
        return outputs

    def example(self, sketch: Sketch) -> Args:
        """The described arguments of a call that ``draw`` has sketched."""
        raise NotImplementedError

    def prepare(self, task: Task, seed: int) -> None:
        """Make random inputs valid: indices in range, saved statistics that fit."""

    # The rest follows from those.

    def sketch(self, draw: Draw, like: str, gpu: bool, rank: int = 0) -> Sketch:
        """For ``draw``: one of the operators, a floating-point dtype, a layout, and small sizes."""
        device = "CUDA" if gpu else "CPU"
        runs = [
            name
            for name in self.signatures
            if signature.has_kernel(
                self._drawn[name].replace(".", "::", 1), device, "CompositeExplicitAutograd"
            )
        ]
        name = like or draw.pick("operator", dict.fromkeys(runs or self._drawn, 1))
        dtype = draw.pick("dtype", GPU_DTYPES if gpu else CPU_DTYPES)
        layout = draw.pick("layout", {"contiguous": 5, "channels-last": 4, "gaps": 1, "odd offset": 1})
        return Sketch(self._drawn[name], dtype, small_sizes(draw, rank), layout)

    def is_large(self, call: Call, flags: Flags, limit: int) -> bool:
        spans = (max(spec.span, spec.numel) for _, spec in call.tensors())
        return max(self.result_elements(Task(call.op, call.args)), *spans, 0) >= limit - 1

    def vouches_for(self, overload: str) -> bool:
        return not self.rules

    def describe(self, overload: str, args: Args) -> Description | None:
        return Description([Task(signature.name_of(overload), args)])

    def deciding(self, task: Task) -> Iterable[Any]:
        """A learning rate changes with every step, and is no new kind of call."""
        if self.rules:
            return task.args.values()
        types = signature.of(task.name).types
        return [x if "int" in types[name].lower() else _without_numbers(x) for name, x in task.args.items()]

    def outs(self, task: Task) -> Sequence[str]:
        return signature.of(task.name).outs

    def updated(self, task: Task) -> Sequence[str]:
        return signature.of(task.name).updated

    def outputs(self, task: Task, result: Any) -> Sequence[Any]:
        returned = [] if result is None else tree_leaves(result)
        written = tree_leaves([task.args.get(name) for name in (*self.outs(task), *self.updated(task))])
        return [*returned, *(x for x in written if not any(x is each for each in returned if x is not None))]

    def without_outs(self, task: Task) -> Task:
        return Task(
            task.name, Args({name: x for name, x in task.args.items() if name not in self.outs(task)})
        )

    def by_torch(self, task: Task) -> Any:
        return signature.of(task.name)(task.args)

    def split(self, task: Task) -> Any:
        blanks, reading, limit = self.on_meta(task), self.without_outs(task), overrides().limit
        kernel = Kernel(lambda args, into: self._on_slabs(task, args, into), budget=slab_bytes())
        axes, allocates = self.axes(reading), self.meta_strides or self.miniature(reading) is not None
        slab = max(axes.elements(axes.tile(kernel.budget / axes.dtype.itemsize))) if axes else math.inf
        if not axes or slab >= min(limit, 2 * SLAB_BYTES / axes.dtype.itemsize):
            doubles = any(x.dtype is torch.float64 for x in tensors_of(task.args))
            # A formula's budget counts its temporaries, so each of its slabs stays under the limit.
            plain = Kernel(
                dtype=torch.float64 if doubles else torch.float32,
                budget=min(16 * limit, SLAB_BYTES),
                has_results=True,
            )
            if formula := self.formula(reading, plain):
                axes, kernel, allocates = formula, plain, True
            elif not axes or slab >= limit:
                if self.safe:
                    return self.by_torch(task)
                raise Declined("it cannot be cut into slabs that are small enough")
        assert axes is not None

        def compute(into: Sequence[Tensor] | None) -> list[Any]:
            return split(axes, kernel, into or (self.allocate(task, blanks) if allocates else None))

        return self.write(task, blanks, compute)

    def on_meta(self, task: Task) -> list[Any]:
        """The results' shapes, dtypes and strides. The meta kernel also checks the arguments."""
        try:
            args = tree_map_only(Tensor, lambda x: native.meta_tensor(TensorSpec.of(x)), dict(task.args))
            return tree_leaves(signature.of(task.name)(Args(args)))
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            if task.name.startswith("aten."):
                raise Declined from None
            return []  # somebody's own operator need not have a meta kernel

    def allocate(self, task: Task, blanks: Sequence[Any]) -> list[Any]:
        device, models = tensors_of(task.args)[0].device, blanks
        if self.meta_strides:
            return [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device) for x in blanks]
        if (small := self.miniature(self.without_outs(task))) is not None:
            models = self._on_slabs(task, small, ())
        return [
            _empty(blank, like, device)
            if isinstance(blank, Tensor) and like is not None
            else (None if like is None else blank)
            for blank, like in zip(blanks, models, strict=False)
        ]

    def write(self, task: Task, blanks: Sequence[Any], compute: Any) -> Any:
        """Return as the operator does.

        ``compute`` gets the caller's ``out=`` tensors, if it may write them.
        """
        own = signature.of(task.name)
        targets = [task.args[name] for name in own.outs or (own.updated if own.functional is not own else ())]
        if not targets:
            results = compute(None)
        else:
            for target, blank in zip(targets, blanks, strict=False):
                if target.shape != blank.shape:
                    target.resize_(blank.shape).as_strided_(blank.shape, blank.stride())
            if any(map(overlap.overlaps_itself, targets)):
                raise Declined("it writes to a tensor whose elements may share memory")
            read = [x for x in tensors_of(self.without_outs(task).args) if own.outs or x is not targets[0]]
            shared = any(overlap.overlaps(x, target) for x in read for target in targets)
            computed = compute(None if shared else targets)
            results = [x if x is y else x.copy_(y) for x, y in zip(targets, computed, strict=True)]
        return results[0] if len(results) == 1 else tuple(results)

    def _on_slabs(self, task: Task, args: Args, into: Sequence[Tensor | None]) -> Sequence[Any]:
        own = signature.of(task.name)
        if own.outs:
            return tree_leaves(own(args.but(**{name: task.args[name].new_empty(0) for name in own.outs})))
        # A complex out= tensor may come back as a lazy conjugate, which the result around it would not be.
        real = not any(x is not None and x.is_complex() for x in into)
        if into and real and not own.updated and (form := own.with_outs):
            layouts = {x is not None and TensorSpec.of(x).layout for x in (tensors_of(args)[0], *into)}
            if len(layouts) == 1 and "strided" not in layouts:
                return tree_leaves(form(args.but(**dict(zip(form.outs, into, strict=True)))))
        return tree_leaves((own.functional or own)(args))

    def is_random(self, task: Task) -> bool:
        seeded = torch.Tag.nondeterministic_seeded in signature.of(task.name).operator.tags
        return seeded and bool(task.args.get("dropout_p", 1))

    def why_unchecked(self, task: Task) -> str | None:
        return "its result is random" if self.is_random(task) else None

    def judged(self, task: Task) -> set[str]:
        """The operators whose kernels the reference must not run."""
        return {family_of(task)}

    def check(self, task: Task, outputs: Sequence[Any], quick: bool = False) -> Check:
        if reason := self.why_unchecked(task):
            raise CannotCheck(reason)
        subject = subject_of(self, task, self.comparable(task, outputs))
        return judging.judge(subject, quick, few_may_cancel=bool(self.gradient_of(task)))

    def check_own_inputs(self, task: Task, outputs: Sequence[Any], quick: bool = False) -> Check:
        return self.check(task, outputs, quick)

    def by_reference(self, task: Task) -> Any:
        before = self.snapshot(task)
        result = self.by_torch(task)  # for the form of its results
        judging.overwrite(subject_of(self, before, self.comparable(task, self.outputs(task, result))))
        return result

    def proves_nothing(self, task: Task, blank: set[str], blank_result: bool) -> bool:
        data = {name for name, x in self.without_outs(task).args.items() if _holds_floats(x)} - _PARAMETERS
        return bool(blank & data) and (blank_result or data <= blank)

    def inputs(self, call: Call, device: torch.device, seed: int, near: Mapping[str, Any]) -> Args:
        own, args = signature.of(call.op), Args()
        if unknown := call.args.keys() - own.types.keys():
            raise ValueError(f"{call.op} has no argument {min(unknown)!r}; expected {', '.join(own.names)}")
        # Beside floating-point tensors, integers are indices: these fit every dimension of the first tensor.
        floats = [spec for _, spec in call.tensors() if "float" in spec.dtype or "complex" in spec.dtype]
        bounds = (0, min(floats[0].shape, default=1)) if floats else (1, 10)

        def value(name: str, given: Any, seed: int) -> Any:
            if isinstance(given, tuple):
                return [value(name, item, seed + 1024 * index) for index, item in enumerate(given)]
            if isinstance(given, str) and "str" not in own.types[name]:
                return (
                    device if "Device" in own.types[name] else getattr(torch, given, None) or complex(given)
                )
            if not isinstance(given, TensorSpec):
                return given
            tensor = inputs.allocate(given, device)
            if tensor.is_floating_point() or tensor.is_complex():
                inputs.fill_reals(tensor, seed, near.get(name))
            else:
                inputs.fill_integers(tensor, seed, *((0, 2) if given.dtype == "bool" else bounds))
            return tensor

        for index, name in enumerate(own.names):
            args[name] = value(name, call.args.get(name, own.defaults.get(name)), 64 * seed + 2 * index)
        self.prepare(Task(call.op, args), seed)
        return args

    def function_of(self, call: Call) -> tuple[str, str]:
        return "torch", f"ops.{call.op}"

    def arguments_like(self, task: Task, like: str) -> tuple[Sequence[Any], dict[str, Any]]:
        return signature.of(task.name).spread(task.args)

    def build(self, sketch: Sketch) -> Call:
        args = self.example(sketch)
        first = next((name for name, x in args.items() if isinstance(x, TensorSpec) and x.numel), None)
        return Call.of(sketch.op, **(args | {first: sketch.laid_out(args[first])} if first else args))

    def accepts(self, call: Call) -> bool:
        own = signature.of(call.op)
        args = tree_map_only(TensorSpec, native.meta_tensor, dict(call.args))
        args |= {name: getattr(torch, x) for name, x in args.items() if "ScalarType" in own.types[name] and x}
        try:
            self.on_meta(Task(call.op, Args(args)))
        except Declined:
            return False
        return True

    def measures(self, call: Call) -> dict[str, int]:
        results = self.result_elements(Task(call.op, call.args))
        return {name: size for name, size in {**super().measures(call), "result": results}.items() if size}


def shrunk(args: Args, full: int = 0) -> Args:
    """With zeros of the same layouts for its tensors, of size 2 at most. The last ``full`` sizes are 2."""

    def small(x: Tensor) -> Tensor:
        shape = [2 if dim >= x.dim() - full else min(size, 2) for dim, size in enumerate(x.shape)]
        stored = [size if step else 1 for size, step in zip(shape, x.stride(), strict=True)]
        zeros = torch.empty_permuted(stored, TensorSpec.of(x).order, dtype=x.dtype, device=x.device).zero_()
        steps = [own if step else 0 for own, step in zip(zeros.stride(), x.stride(), strict=True)]
        return (zeros.conj() if x.is_conj() else zeros).as_strided(shape, steps)

    return Args(tree_map_only(Tensor, small, dict(args)))


def _empty(blank: Tensor, like: Tensor, device: torch.device) -> Tensor:
    """Of the blank's shape, and otherwise like the miniature's result, which may be left empty."""
    shape = like.shape if like.shape == (0,) else blank.shape
    order = TensorSpec.of(like if like.dim() == len(shape) else blank).order
    return torch.empty_permuted(shape, order, dtype=like.dtype, device=device)


def small_sizes(draw: Draw, rank: int) -> tuple[int, ...]:
    return tuple(draw.rng.choice(SIZES[: max(23 - 3 * rank, 5)]) for _ in range(rank))


def _is_composite(overload: str) -> bool:
    """Whether it only calls other operators, on a GPU too."""
    made_of_others = signature.has_kernel(overload, "CompositeImplicitAutograd")
    return made_of_others and not signature.has_kernel(overload, "CUDA")


def family_of(task: Task) -> str:
    """Such as "cumsum", for each of its forms."""
    return family(signature.of(task.name).operator)


def tensors_of(args: Args) -> list[Tensor]:
    return [x for x in tree_leaves(list(args.values())) if isinstance(x, Tensor)]


def _holds_floats(value: Any) -> bool:
    return any(isinstance(x, Tensor) and x.is_floating_point() and x.numel() for x in tree_leaves(value))


def _without_numbers(value: Any) -> Any:
    if type(value) is list:
        return [_without_numbers(item) for item in value]
    return (value == 0, value == 1) if type(value) in (int, float) else value
