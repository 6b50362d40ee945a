"""Timing a model's step as eager torch, under ``fast=True``, compiled, and both."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

import repro
from repro.bench.measure import first_line
from repro.bench.models import Model
from repro.bench.workloads import require_known
from repro.cases import instruments
from repro.fusion.compiler import finish_compiling
from repro.internals.dispatcher import tree_leaves, tree_map_only
from repro.records import Flags
from repro.records.benchmark import ModelBenchmark, ModelRow, ModelRun
from repro.runtime import tuning
from repro.system import timing
from repro.system.loaded import stack
from repro.watch.guards import guard_for_timing

WAYS = ("eager", "fast", "compiled", "both")
MAX_CPU_INPUT = 2**18  # elements of a row's input; the rows' own would take a CPU many minutes
_MOST_WARM_UPS = 20  # a model whose shapes keep changing is never fully tuned

Inputs = Sequence[Any]
Results = list[list[Tensor]]  # the outputs, and in training the parameters' gradients


@dataclass(frozen=True)
class Options:
    device: torch.device
    ways: tuple[str, ...] = WAYS  # "eager" is always timed, since the others are compared with it
    rounds: int = 5
    float32: bool = False  # also measure each way's error from the model in float32

    def __post_init__(self) -> None:
        require_known("way", self.ways, WAYS)


def benchmark(models: Sequence[Model], options: Options) -> Iterator[ModelBenchmark]:
    """Gives all that is measured so far after each way. What fails says why, and the rest still runs."""
    rows: list[ModelRow] = []
    for model in models:
        for row in _measure(model, options):
            yield ModelBenchmark(stack(options.device), (*rows, row))
        rows.append(row)


def _problem(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"needs a package: pip install {(error.name or '').partition('.')[0]}"
    return f"{type(error).__name__}: {first_line(error)}"


def _measure(model: Model, options: Options) -> Iterator[ModelRow]:
    device, row = options.device, ModelRow(model.name)
    if device.type == "cpu" and math.prod(model.input) > MAX_CPU_INPUT:
        yield replace(row, problem=f"on a CPU, give it an --input of at most {MAX_CPU_INPUT} elements")
        return
    try:
        module, inputs = model.make(device)
    except Exception as error:  # of the user's code, or of a library
        yield replace(row, problem=_problem(error))
        return
    row = replace(row, step=_in_words(model, inputs))
    references: dict[str, Results] = {}
    for way in [each for each in WAYS if each in ("eager", *options.ways)]:
        try:
            run, results = _run(way, model, module, inputs, options)
            references.setdefault("eager", results)
            run = replace(run, difference=_distance(results, references["eager"]))
            if options.float32:
                if "float32" not in references:
                    references["float32"] = _in_float32(model, module, inputs, device)
                run = replace(run, error=_distance(results, references["float32"]))
            row = replace(row, runs=row.runs | {way: run})
        except Exception as error:
            row = replace(row, problem="; ".join(filter(None, (row.problem, f"{way}: {_problem(error)}"))))
        yield row
        if not row.runs:
            return


def _in_words(model: Model, inputs: Inputs) -> str:
    tensors = [f"{x.dtype} {tuple(x.shape)}" for x in tree_leaves(inputs) if isinstance(x, Tensor)]
    text = f"{'a training step' if model.train else 'a forward pass'} on {', '.join(tensors) or 'no tensor'}"
    text += ", channels-last" if model.channels_last else ""
    text += f", under {model.autocast} autocast" if model.autocast else ""
    return text.replace("torch.", "")


def _step(model: Model, module: Any, inputs: Inputs, device: torch.device) -> Results:
    with torch.set_grad_enabled(model.train):
        with torch.autocast(device.type, model.autocast, enabled=bool(model.autocast)):
            outputs = [x for x in tree_leaves(module(*inputs)) if isinstance(x, Tensor)]
        if not outputs:
            raise TypeError("the model gave no tensor")
        if not model.train:
            return [read(outputs)]
        loss: Any = sum(x.float().square().mean() for x in outputs if x.requires_grad)
        parameters = [x for x in module.parameters() if x.requires_grad]
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
    return [[x.detach() for x in outputs], read([x for x in gradients if x is not None])]


def read(results: list[Tensor]) -> list[Tensor]:
    """Under ``fast=True``, a result's last kernel may wait until its memory is asked for."""
    for x in results:
        x.data_ptr()
    return results


def warm_up(step: Callable[[], object]) -> None:
    """Runs it until its calls are tuned and its fused kernels are compiled, as they are later in a job."""
    for _ in range(_MOST_WARM_UPS):
        tuning.renew_allowance()
        before = tuning.measurements()
        step()
        if tuning.measurements() == before:
            break
    finish_compiling()


def _run(way: str, model: Model, module: Any, inputs: Inputs, options: Options) -> tuple[ModelRun, Results]:
    if way in ("compiled", "both"):
        torch.compiler.reset()
        module = torch.compile(module, dynamic=False)
    device = options.device
    step = functools.partial(_step, model, module, inputs, device)
    torch.manual_seed(0)
    instruments.synchronize(device)
    began = time.perf_counter()
    with guard_for_timing(fast=True) if way in ("fast", "both") else contextlib.nullcontext() as guard:
        results = step()
        instruments.synchronize(device)
        first_call, summary = 1000 * (time.perf_counter() - began), guard.summary() if guard else None
        if guard:
            warm_up(step)
        with instruments.peak_memory(device) as peak:
            step()
            held = peak()
        times = timing.Timing.of([timing.sample(step, device) for _ in range(options.rounds)])
        return ModelRun(times, first_call, held, 0.0, None, _kernels(step, device), summary), results


def _kernels(step: Callable[[], Any], device: torch.device) -> dict[str, float]:
    """The milliseconds of one step in each GPU kernel, or on a CPU in each of torch's operators."""
    gpu = device.type == "cuda"
    with instruments.profiler(device) as profile:
        step()
        instruments.synchronize(device)
    spent: Counter[str] = Counter()
    events = [event for event in profile.function_events if event.device_type.name == device.type.upper()]
    busy_until = 0.0  # some kernels start early and wait for the one before, which is not their time
    for event in sorted(events, key=lambda event: event.time_range.end):
        alone = event.time_range.end - max(event.time_range.start, busy_until)
        spent[event.name] += (alone if gpu else event.self_cpu_time_total) / 1000
        busy_until = event.time_range.end
    return dict(spent.most_common())


def _in_float32(model: Model, module: Any, inputs: Inputs, device: torch.device) -> Results:
    if not isinstance(module, nn.Module):
        raise TypeError("only an nn.Module can be run in float32")
    inputs = tree_map_only(Tensor, lambda x: x.float() if x.is_floating_point() else x, inputs)
    torch.manual_seed(0)
    with Flags(conv_tf32=False, matmul_tf32=False).applied(), repro.guard():  # its tensors are twice as large
        return _step(replace(model, autocast=None), copy.deepcopy(module).float(), inputs, device)


def _distance(results: Results, references: Results) -> float:
    """The relative error in the 2-norm, of the outputs or of the gradients, whichever is larger."""
    distances = []
    for mine, theirs in zip(results, references, strict=True):
        gap = torch.stack([(x.float() - y.float()).norm() for x, y in zip(mine, theirs, strict=True)]).norm()
        size = torch.stack([y.float().norm() for y in theirs]).norm()
        distances.append(gap / size.clamp_min(1e-30))
    return float(torch.stack(distances).max())
