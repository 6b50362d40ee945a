"""Random eager programs. A step draws its operands from a pool of tensors, and adds its result to that."""

import ctypes
import math
import random

import torch
import torch.nn.functional as F

SIZES = (1, 2, 3, 4, 8, 8, 16, 16, 17, 24, 32)
UNARY = (
    *(torch.neg, torch.abs, torch.relu, torch.sigmoid, torch.tanh, torch.sin, torch.square, torch.erf),
    *(F.silu, F.gelu, F.mish, F.elu, F.hardswish, F.relu6, lambda x: F.gelu(x, approximate="tanh")),
    *(lambda x: F.leaky_relu(x, 0.1), lambda x: x.clamp(-0.7, 1.3), lambda x: x.clamp_min(1e-3)),
    *(
        lambda x: x * 1.37,
        lambda x: x + 0.1,
        lambda x: x / 3.3,
        lambda x: 1 - x,
        lambda x: x / 7,
        lambda x: x**3,
    ),
    *(lambda x: (x.abs() + 0.5).float().rsqrt(), lambda x: (x.abs() + 1).log(), lambda x: (-x.abs()).exp()),
    *(lambda x: x * (x > 0.2), lambda x: x.masked_fill(x < 0, 0.3), lambda x: 2 / (x.abs() + 1)),
)
BINARY = (
    *(
        torch.add,
        torch.sub,
        torch.mul,
        lambda a, b: a / (b.abs() + 1),
        lambda a, b: torch.add(a, b, alpha=0.5),
    ),
    *(lambda a, b: torch.where(a > b, a, b), lambda a, b: torch.addcmul(a, b, a, value=0.7)),
)
IN_PLACE = (torch.relu_, lambda x: x.mul_(0.7), lambda x: x.add_(1), lambda x: F.silu(x, inplace=True))


class Program:
    """Two of one seed make the same calls. ``exact`` ones have no sums, so they must give torch's bits."""

    def __init__(self, seed, device, exact, trains=False, most=2**14, repeats=False):
        self.repeats = repeats
        self.random, self.device, self.exact, self.trains, self.most = (
            random.Random(seed),
            device,
            exact,
            trains,
            most,
        )
        self.generator, self.log = torch.Generator().manual_seed(seed), []
        self.dtypes = [torch.float32, *self.random.sample([torch.bfloat16, torch.float16] * 2, 2 * exact)]
        self.leaves, self.pool, self.seen = [], [], []

    def run(self):
        """Its results: what is left in the pool, what it looked at on the way, and any gradients."""
        self.pool.append(self.new(self.shape()).clone())
        for _ in range(self.random.randint(4, 16)):
            step = self.random.choice(self.steps())
            x = self.random.choice(self.pool[-1:] * 2 + self.pool)
            self.log.append(f"{step.__name__} {tuple(x.shape)} {x.stride()} {x.dtype}")
            if (y := step(x)) is not None and y.dim() and 0 < y.numel() <= 4 * self.most:
                self.pool.append(y)
            del x, y
            if len(self.pool) > 1 and self.random.random() < 0.7:
                del self.pool[self.random.randrange(len(self.pool) - 1)]
        if not self.trains:
            return self.pool + self.seen
        weights = [torch.randn(x.shape, generator=self.generator).to(x) for x in self.pool]
        ends = [(x * 1, w) for x, w in zip(self.pool, weights, strict=True)]
        gradients = torch.autograd.grad(
            [x for x, _ in ends], self.leaves, [w.clone() for _, w in ends], allow_unused=True
        )
        return [x.detach() for x in self.pool] + [x for x in gradients if x is not None]

    def steps(self):
        steps = [self.unary, self.binary, self.view] * 3 + [
            self.cast,
            self.cat,
            self.pad,
            self.stretch,
            self.reshape,
        ]
        if self.trains:
            steps += [self.in_place_on_new]
        else:
            steps += [self.in_place, self.look, self.write]
        return steps + [self.reduce, self.norm, self.norm, self.conv] * (not self.exact)

    def shape(self):
        while (
            math.prod(shape := self.random.choices(SIZES, k=self.random.randint(1, 5))) > self.most
            or math.prod(shape) < 64
        ):
            pass
        return shape

    def new(self, shape, dtype=None, shuffles=True):
        order = (
            self.random.sample(range(len(shape)), len(shape))
            if shuffles and self.random.random() < 0.3
            else [*range(len(shape))]
        )
        values = torch.randn(tuple(shape), generator=self.generator).to(
            dtype or self.random.choice(self.dtypes)
        )
        x = torch.empty_permuted(shape, order, dtype=values.dtype, device=self.device).copy_(values)
        self.leaves.append(x.requires_grad_(self.trains))
        return x

    def dim(self, x):
        return self.random.randrange(x.dim())

    def unary(self, x):
        return self.random.choice(UNARY)(x)

    def binary(self, x):
        alike = [y for y in self.pool if y.shape == x.shape]
        shape = [self.random.choice([1, size]) for size in x.shape][self.dim(x) * self.random.randrange(2) :]
        other = self.random.choice([self.new(shape), self.new(x.shape).clone(), *alike])
        return self.random.choice(BINARY)(*self.random.sample([x, other], 2))

    def view(self, x):
        dim = self.dim(x)
        start, size = self.random.randrange(x.shape[dim]), x.shape[dim]
        views = (
            lambda: x.permute(self.random.sample(range(x.dim()), x.dim())),
            lambda: x[(slice(None),) * dim + (slice(start, None, self.random.choice([1, 1, 2, 3])),)],
            lambda: x.select(dim, start),
            lambda: x.chunk(2, dim)[-1],
            lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]) if x.dim() < 6 else x,
            lambda: x.unfold(dim, min(size, 3), 2) if x.dim() < 6 and not self.trains else x,
            lambda: x.diagonal(0, 0, -1) if x.dim() > 1 else x,
        )
        return self.random.choice(views)()

    def reshape(self, x):
        shape, left = [], x.numel()
        for _ in range(self.random.randrange(5)):
            shape.append(self.random.choice([size for size in range(1, 33) if left % size == 0]))
            left //= shape[-1]
        return x.reshape(self.random.sample([*shape, left], len(shape) + 1))

    def cast(self, x):
        last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim(), torch.contiguous_format)
        casts = (
            x.clone,
            x.contiguous,
            lambda: x.contiguous(memory_format=last),
            lambda: x.to(self.random.choice(self.dtypes)),
        )
        return self.random.choice(casts)()

    def cat(self, x):
        dim = self.dim(x)
        other = self.new([*x.shape[:dim], self.random.choice(SIZES[:5]), *x.shape[dim + 1 :]], x.dtype)
        parts = self.random.choices(
            [x, x * 2, other, other.clone(), x.narrow(dim, 0, 1)], k=self.random.randint(1, 3)
        )
        return torch.cat([x, *parts][:: self.random.choice([1, -1])], dim)

    def pad(self, x):
        mode = self.random.choice(["constant", "replicate", "reflect"]) if 2 <= x.dim() <= 5 else "constant"
        if mode == "constant":
            least = [-(size > 2) for size in x.shape[::-1][: self.random.randint(1, 3)] for _ in range(2)]
            return F.pad(
                x, [self.random.randint(each, 2) for each in least], value=self.random.choice([0, 0.3])
            )
        if self.trains and (self.exact or self.repeats):  # their gradients are sums, on a GPU in any order
            return x
        sizes = x.shape[::-1][: max(x.dim() - 2, 1)]
        return F.pad(x, [self.random.randint(0, min(size - 1, 2)) for size in sizes for _ in range(2)], mode)

    def stretch(self, x):
        if x.dim() == 4 and x.shape[1] % 4 == 0 and self.random.random() < 0.5:
            return F.pixel_shuffle(x, 2)
        if x.dim() == 4 and x.shape[2] % 2 == x.shape[3] % 2 == 0 and self.random.random() < 0.5:
            return F.pixel_unshuffle(x, 2)
        if x.dim() in (3, 4, 5) and self.random.random() < 0.6:
            scales = self.random.choices([1, 2, 2, 4], k=x.dim() - 2)
            return F.interpolate(
                x, scale_factor=scales, mode=self.random.choice(["nearest", "nearest-exact"])
            )
        return x.repeat(self.random.choices([1, 1, 2, 3], k=x.dim()))

    def is_writable(self, x):
        """No two of its elements share memory."""
        length = 1
        for stride, size in sorted(
            (stride, size) for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1
        ):
            if stride < length:
                return False
            length = stride * size
        return True

    def in_place(self, x):
        if self.is_writable(x):
            changes = (
                *IN_PLACE,
                lambda x: x.add_(x * 2),
                lambda x: x.mul_(x),
                lambda x: x.copy_(self.new(x.shape) * 2),
            )
            self.random.choice(changes)(x)

    def in_place_on_new(self, x):
        return self.random.choice(IN_PLACE)((x * 2).contiguous().view(-1).view(x.shape))

    def look(self, x):
        looks = (
            lambda: x.cpu().clone(),
            lambda: torch.from_dlpack(x).clone(),
            lambda: x.data.flip(0),
            lambda: torch.tensor(x.tolist()),
        )
        self.seen.append(self.random.choice(looks)().contiguous())

    def write(self, x):
        """To an input, or past the dispatcher."""
        x = self.random.choice([x, *self.leaves])
        if x.is_cpu and self.random.random() < 0.5:
            ctypes.memset(x.data_ptr(), 0, x.itemsize)
        elif self.is_writable(x):
            self.random.choice([x, x.data, torch.from_dlpack(x)])[..., 0] = 0.5

    def reduce(self, x):
        dims = self.random.sample(range(x.dim()), self.random.choice([1, 1, self.dim(x) + 1]))
        count = math.prod(x.shape[dim] for dim in dims)
        forms = (
            lambda: x * torch.rsqrt(x.pow(2).mean(dims, keepdim=True) + 0.1),
            lambda: F.normalize(x, dim=dims[0], eps=0.1),
            lambda: x - x.mean(dims, keepdim=True),
            lambda: x.sum(dims) / count,
            lambda: F.layer_norm(
                x, x.shape[-1:], *(self.new(x.shape[-1:], x.dtype) for _ in range(2)), eps=0.1
            ),
        )
        return self.random.choice(forms)()

    def norm(self, x):
        if not 3 <= x.dim() <= 5 or math.prod(x.shape[2:]) < 2:
            return None
        channels = x.shape[1]
        weight, bias = (self.random.choice([None, *[self.new([channels], x.dtype)] * 2]) for _ in range(2))
        bias = None if weight is None else bias  # torch's gradient on a GPU raises for a bias alone
        running = [torch.full([channels], each, dtype=x.dtype, device=x.device) for each in (0.1, 0.9)]
        self.seen += running
        groups = self.random.choice([each for each in range(1, 33) if channels % each == 0])
        forms = (
            lambda: F.group_norm(
                x.contiguous(),
                groups,
                *(None, None) if bias is None else (weight, bias),
                0.1,
            ),
            lambda: F.instance_norm(x, None, None, weight, bias, eps=0.1),
            lambda: F.batch_norm(x, *running, weight, bias, self.random.random() < 0.7, eps=0.1),
        )
        return self.random.choice(forms)()

    def conv(self, x):
        if x.dim() not in (3, 4, 5):
            return None
        rank, filters, taps = x.dim() - 2, self.random.choice([3, 8, 16]), self.random.choice([1, 3])
        transposed = self.random.random() < 0.2
        shape = (x.shape[1], filters) if transposed else (filters, x.shape[1])
        weight = self.new([*shape, *[taps] * rank], x.dtype, shuffles=False) / math.sqrt(
            x.shape[1] * taps**rank
        )
        if rank == 2 and self.random.random() < 0.5:
            x = F.interpolate(x, scale_factor=2)
        function = getattr(F, f"conv{'_transpose' * transposed}{rank}d")
        return function(
            x, weight, self.random.choice([None, self.new([filters], x.dtype)]), padding=taps // 2
        )


def strides(x, trains):
    """Autograd adds gradients in place or not, as it can. That shows where a dimension has size 1."""
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1 or not trains]


def check(seed, device, exact, trains, fusing, most=2**14):
    """Returns how many chains were fused."""
    expected = Program(seed, device, exact, trains, most).run()
    program = Program(seed, device, exact, trains, most)
    with fusing(device) as guard:
        got = program.run()
        got = [x.data if seed % 2 else x for x in got]
    steps = "\n".join([f"seed {seed}", *program.log])
    forms = [[(x.shape, x.dtype, strides(x, trains)) for x in each] for each in (got, expected)]
    assert forms[0] == forms[1], f"{[x for x in zip(*forms, strict=True) if x[0] != x[1]]}\n{steps}"
    for ours, theirs in zip(got, expected, strict=True):
        # A gradient adds, wherever an operand was broadcast.
        error = 0 if exact and not trains else 0.05 if exact else 2e-4 if device == "cpu" else 2e-2
        size = float(theirs.abs().nan_to_num(0, 0, 0).max()) + 1
        torch.testing.assert_close(
            ours, theirs, rtol=error, atol=error * size, equal_nan=True, msg=lambda text: f"{text}\n{steps}"
        )
    return sum(each.times for each in guard.summary().fused)
