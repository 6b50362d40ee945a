"""Somebody's own operator, and all that repro needs to know about it."""

import torch

import repro
from repro.records import Args


@torch.library.custom_op("toy::scale_rows", mutates_args=())
def scale_rows(input: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """A simulated fault: the kernel's offsets end at 4096, as a real one's do at 2^31."""
    result = (input * scale[:, None]).contiguous()
    result.view(-1)[4096:] = 0
    return result


class ScaleRows(repro.Operator):
    operators = ("toy::scale_rows",)

    def cut(self, task):
        return repro.Cut("rc", input="rc", scale="r")

    def reference(self, task):
        return task.args.input * task.args.scale[:, None]

    def draw(self, draw, like, gpu):
        return self.sketch(draw, like, gpu, rank=2)

    def example(self, sketch):
        return Args(input=sketch.tensor(*sketch.sizes), scale=sketch.tensor(sketch.sizes[0]))


repro.register(ScaleRows())
