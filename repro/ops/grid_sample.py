"""``grid_sample`` and its gradient. A slab is some channels, whole, and some places of the grid."""

from __future__ import annotations

from dataclasses import replace

from repro.records import Args, Call
from repro.records.sketch import Sketch
from repro.runtime.labels import Cut
from repro.runtime.operation import Draw, Task, register
from repro.runtime.operator import Operator
from repro.runtime.split import Axes


class Sampling(Operator):
    operators = tuple(f"aten::grid_sampler_{rank}d{way}" for rank in (2, 3) for way in ("", "_backward"))

    def cut(self, task: Task) -> Cut:
        places = "dhw"[5 - len(task.args.input.shape) :]
        image, grid, output = "nc" + "." * len(places), f"n{places}.", f"nc{places}"
        results = (image, grid) if "grad_output" in task.args else (output,)
        return Cut(*results, input=image, grid=grid, grad_output=output)

    def axes(self, task: Task) -> Axes:
        return replace(self.cut(task).axes(task.args), widens=True)

    def roundings(self, task: Task) -> float:
        """Atomic additions round each time."""
        return 16

    def draw(self, draw: Draw, like: str, gpu: bool) -> Sketch:
        sketch = self.sketch(draw, like, gpu, rank=5)
        return replace(sketch, dtype="float32", sizes=sketch.sizes[: 4 + ("3d" in sketch.op)]).with_options(
            padding_mode=draw.pick("padding", {0: 1, 1: 1, 2: 1}),
            align_corners=draw.pick("align corners", {False: 1, True: 1}),
        )

    def example(self, sketch: Sketch) -> Args:
        """The image is small: float32 holds the places in a large one too coarsely to judge."""
        batch, channels, *places = sketch.sizes
        args = Args(input=sketch.tensor(batch, channels, *(min(size, 65) for size in places)))
        args |= {
            "grid": sketch.tensor(batch, *places, len(places)),
            "interpolation_mode": 0,
            **sketch.options,
        }
        if "backward" in sketch.op:
            args |= {"grad_output": sketch.tensor(*sketch.sizes), "output_mask": (True, True)}
        return args

    def cost(self, call: Call, gpu: bool) -> float:
        return 30.0 * max(self.measures(call).values())


register(Sampling())
