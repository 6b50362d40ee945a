"""From a public function to the plan: directly, or through a ``torch.ops.repro`` operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from repro.internals import dispatcher
from repro.internals.threads import bypass
from repro.oracle.tracing import Recorder
from repro.records import Call
from repro.runtime import layouts, replays
from repro.runtime.plan import all_to_torch
from repro.runtime.planner import execute, plan_for, with_gradients
from repro.runtime.settings import check_backend

LIBRARY = torch.library.Library("repro", "FRAGMENT")
_PLAIN = (Tensor, torch.nn.Parameter)

Form = tuple[Sequence[int], bool]  # a result's shape, and whether it is channels-last
Needs = Sequence[bool]  # for each argument, whether it needs a gradient
Gradients = Sequence[Tensor | None]

# For ``explain`` and ``verify``: the call that a function makes of its arguments, where tracing would give
# several. Each has one of our public functions for its key, or one of torch's.
readers: dict[Callable[..., Any], Callable[..., Call]] = {}


def route(
    schema: str,
    call_of: Callable[..., Call | None],
    form: Callable[..., Form],
    direct: Callable[..., Tensor] | None = None,
    **gradients: Any,
) -> Callable[..., Tensor]:
    """A function whose arguments are those of the schema: its tensors first, and the backend last.

    ``call_of`` gives the call that they make. Where no operator of torch's is that call it gives None, and
    ``direct`` computes the result. ``form`` gives the result's shape and layout.
    """
    count = schema.partition("->")[0].count("Tensor")

    def real(*args: Any) -> Tensor:
        if (call := call_of(*args)) is None:
            return direct(*args)  # type: ignore[misc]
        return layouts.laid_out(execute(call, args[-1]), form(*args)[1])

    operator = define(schema, real, lambda *args: layouts.empty(args[0], *form(*args)), **gradients)

    def run(*args: Any) -> Tensor:
        tensors = args[:count]
        call = call_of(*args) if is_plain(*tensors) else None
        result = without_our_node(call, args[-1], tensors) if call else None
        return operator(*args) if result is None else result

    return run


def without_our_node(call: Call, backend: str, tensors: Sequence[Any]) -> Tensor | None:
    """None if autograd must record our operator, so that the gradients get their backends too."""
    plan = plan_for(call, tune=backend == "auto")
    if needs_grad(*tensors):
        needs = tuple([x.requires_grad for x in tensors[:2]])
        if backend != "auto" or not all_to_torch(with_gradients(plan, needs)):
            return None
    return execute(call, backend, plan)  # type: ignore[no-any-return]


def define(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    backward: Callable[..., Gradients] | None = None,
    saved: int = 0,
    batched: Callable[..., Any] | None = None,
    tag: torch.Tag = torch.Tag.pt2_compliant_tag,
) -> Callable[..., Any]:
    """An operator, as a function that also works under ``torch.func``.

    ``backward(grad, needs, *arguments)`` gets the first ``saved`` arguments and all that are no tensors, and
    then any further results, which have no gradient. It gives the gradients of the leading arguments, and is
    made of such operators, so gradients of any order work. ``batched(mapped, *arguments)`` is a rule for
    ``vmap``, with the samples first. Where it gives None, the samples go one by one.
    """
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(tag,))
    LIBRARY.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"repro::{name}", fake, lib=LIBRARY)
    operator = getattr(torch.ops.repro, name).default
    if backward is None:
        return operator  # type: ignore[no-any-return]

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        further = output[1:] if isinstance(output, tuple) else ()
        ctx.mark_non_differentiable(*further)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[:saved], *further)
        ctx.rest = [None if isinstance(x, Tensor) else x for x in inputs[saved:]]

    def gradients(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Any, ...]:
        kept = ctx.saved_tensors
        args = *kept[:saved], *ctx.rest, *kept[saved:]
        found = () if grad is None else backward(grad, ctx.needs_input_grad, *args)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    def vmap(info: Any, dims: Sequence[Any], *args: Any) -> tuple[Any, int]:
        dims = [dim if isinstance(x, Tensor) else None for x, dim in zip(args, dims, strict=True)]
        args = tuple(x if dim is None else x.movedim(dim, 0) for x, dim in zip(args, dims, strict=True))
        mapped = [dim is not None for dim in dims]
        if batched and (result := batched(mapped, *args)) is not None:
            return result, 0
        pairs = list(zip(args, mapped, strict=True))
        results = [call(*(x[i] if own else x for x, own in pairs)) for i in range(info.batch_size)]
        several = isinstance(results[0], tuple)
        return tuple(map(torch.stack, zip(*results, strict=True))) if several else torch.stack(results), 0

    torch.library.register_autograd(f"repro::{name}", gradients, setup_context=save, lib=LIBRARY)
    torch.library.register_vmap(f"repro::{name}", vmap, lib=LIBRARY)
    # torch.func cannot differentiate an operator's own registration, only an autograd.Function.
    methods: dict[str, Any] = {"setup_context": save, "backward": gradients, "vmap": vmap}
    methods["forward"] = lambda *args: operator(*args)
    static: dict[str, Any] = {key: staticmethod(x) for key, x in methods.items()}
    function: Any = type(name, (torch.autograd.Function,), static)

    def call(*args: Any) -> Any:
        if is_plain(*(tensors := _tensors_in(args))):
            if not needs_grad(*tensors):
                return real(*args)
            if cpp := replays.binding():
                return _with_our_node(cpp, real, backward, saved, args)
        transformed = not torch.compiler.is_compiling() and dispatcher.is_under_torch_func()
        return function.apply(*args) if transformed else operator(*args)

    return call


def _tensors_in(args: Sequence[Any]) -> list[Tensor]:
    return [x for x in args if isinstance(x, Tensor)]


def _with_our_node(
    cpp: Any, real: Callable[..., Any], backward: Callable[..., Gradients], saved: int, args: Sequence[Any]
) -> Any:
    """The same as the operator, but its autograd node is in C++, where both passes can be replayed."""
    places = [at for at, x in enumerate(args) if isinstance(x, Tensor)]
    kept, rest = [at for at in places if at < saved], [None if isinstance(x, Tensor) else x for x in args]

    def filled(others: Sequence[Any], places: Sequence[int], values: Sequence[Any]) -> list[Any]:
        given = dict(zip(places, values, strict=False))
        return [given.get(at, other) for at, other in enumerate(others)]

    def gradients(grad: Tensor, *values: Any) -> Gradients:
        needs = filled([False] * len(rest), places, values[-len(places) :])
        found = backward(grad, needs, *filled(rest, kept, values), *values[len(kept) : -len(places)])
        return [found[at] for at in places if at < len(found)]

    results = cpp.with_gradients(
        lambda *x: real(*filled(rest, places, x)), gradients, len(kept), _tensors_in(args)
    )
    return tuple(results) if len(results) > 1 else results[0]


def wants_torch(backend: str) -> bool:
    """True for backend="torch", and while ``explain`` or ``verify`` traces down to torch's operators."""
    check_backend(backend)
    traced = not torch.compiler.is_compiling() and isinstance(dispatcher.current_mode(), Recorder)
    return backend == "torch" or traced


def call_torch(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """Call one of torch's functions without the guard intercepting it."""
    if torch.compiler.is_compiling():
        return function(*args)
    with bypass(autocast=True):
        return function(*args)


def autocast_devices(operator: str) -> tuple[str, ...]:
    """The devices on which this torch's autocast casts the arguments of an aten operator."""
    keys = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}
    return tuple(device for device, key in keys.items() if dispatcher.has_kernel(f"aten::{operator}", key))


def autocast(*tensors: Any, float32_on: Sequence[str] | None = None) -> tuple[Any, ...]:
    """Cast as torch's autocast does: to its lower precision, or else to float32 on the given devices."""
    if not dispatcher.is_any_autocast_on():
        return tensors
    kind, devices = tensors[0].device.type, ("cpu", "cuda") if float32_on is None else float32_on
    if kind not in devices or not torch.is_autocast_enabled(kind):
        return tensors
    dtype = torch.get_autocast_dtype(kind) if float32_on is None else torch.float32
    eligible = [x is not None and x.is_floating_point() and x.dtype != torch.float64 for x in tensors]
    return tuple([x.to(dtype) if cast else x for x, cast in zip(tensors, eligible, strict=True)])


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing traces or wraps this call, so that it may skip the dispatcher and its host time."""
    if torch.compiler.is_compiling():
        return False
    for x in tensors:
        if x is not None and (type(x) not in _PLAIN or x.is_meta):
            return False
    if dispatcher.is_in_forward_mode() and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        raise NotImplementedError("repro's operations have no forward-mode gradients; use repro.guard()")
    return not dispatcher.is_traced()


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])  # noqa: C419
