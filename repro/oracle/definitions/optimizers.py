"""One step of a fused optimizer, for one parameter: ``others.items`` has left one tensor in each list."""

from __future__ import annotations

import torch
from torch import Tensor

from repro.oracle.boxes import Box
from repro.oracle.effects import is_skipped_step
from repro.oracle.lazy import Evaluation, Lazy, apply
from repro.oracle.table import Results, defines
from repro.records import Args

Values = dict[str, Tensor]  # a box of each tensor that the step writes, by its argument's name
# In the order of the operators' arguments.
_WRITTEN = (
    "input",
    "grads",
    "exp_avgs",
    "exp_avg_sqs",
    "max_exp_avg_sqs",
    "momentum_buffer_list",
    "state_sums",
)


def _adam(args: Args, x: Values, grad: Tensor) -> Values:
    step, new = float(args.state_steps[0]), {}
    new["exp_avgs"] = args.beta1 * x["exp_avgs"] + (1 - args.beta1) * grad
    new["exp_avg_sqs"] = square = args.beta2 * x["exp_avg_sqs"] + (1 - args.beta2) * grad * grad
    if args.amsgrad:
        new["max_exp_avg_sqs"] = square = torch.maximum(x["max_exp_avg_sqs"], square)
    spread = (square / (1 - args.beta2**step)).sqrt() + args.eps
    return new | {"input": x["input"] - float(args.lr) / (1 - args.beta1**step) * new["exp_avgs"] / spread}


def _sgd(args: Args, x: Values, grad: Tensor) -> Values:
    new, name = {}, "momentum_buffer_list"
    if name in x:
        new[name] = grad if args.is_first_step else args.momentum * x[name] + (1 - args.dampening) * grad
        grad = grad + args.momentum * new[name] if args.nesterov else new[name]
    return new | {"input": x["input"] - float(args.lr) * grad}


def _adagrad(args: Args, x: Values, grad: Tensor) -> Values:
    rate = float(args.lr) / (1 + (float(args.state_steps[0]) - 1) * args.lr_decay)
    sums = x["state_sums"] + grad * grad
    return {"state_sums": sums, "input": x["input"] - rate * grad / (sums.sqrt() + args.eps)}


_STEPS = {"_fused_adam": _adam, "_fused_adamw": _adam, "_fused_sgd": _sgd, "_fused_adagrad": _adagrad}


@defines(*_STEPS, roundings=4, wide_scalars=True)  # in bfloat16, Adam's 0.999 would be 1
def step(name: str, args: Args, ev: Evaluation) -> Results:
    arrays = {key: ev.array(args[key][0]) for key in _WRITTEN if args.get(key)}

    def stepped(box: Box) -> Values:
        x = {key: array.at(box) for key, array in arrays.items()}
        if args.grad_scale is not None:
            x["grads"] = x["grads"] / float(args.grad_scale)
        grad = -x["grads"] if args.maximize else x["grads"]
        if name == "_fused_adamw":
            x["input"] = x["input"] * (1 - float(args.lr) * args.weight_decay)
        elif args.weight_decay:
            grad = grad + args.weight_decay * x["input"]
        return x | _STEPS[name](args, x, grad)

    def result(key: str) -> Lazy:
        return Lazy(ev, arrays[key].shape, lambda box: stepped(box)[key])

    return list(arrays.values()) if is_skipped_step(args) else list(map(result, arrays))


@defines("_amp_foreach_non_finite_check_and_unscale")
def unscale(name: str, args: Args, ev: Evaluation) -> Results:
    """What a gradient scaler does before the step. The last result says whether it has found an infinity."""
    grads, found = [ev.array(x) for x in args.input], ev.array(args.found_inf)
    for grad in grads:
        count = apply(lambda x: (~x.isfinite()).double(), grad).reduced(range(len(grad.shape)))
        found = apply(lambda found, count: torch.where(count > 0, 1.0, found), found, count.arranged())
    return [*(apply(torch.mul, grad, float(args.inv_scale)) for grad in grads), found]
