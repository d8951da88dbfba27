"""Uses of each operator that the compiler has a rule for, on tensors of any shape and layout."""

import torch
from torch.nn import functional

aten = torch.ops.aten
ODD = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1, -1, 0.5, 2.5, 21, -90, 1e-40])
FLOATS = (torch.float32,) * 3 + (torch.float64,)
ANY = (*FLOATS, torch.int64, torch.int32, torch.uint8, torch.bool)
_SIZES = (1, 1, 2, 3, 5, 8, 16, 17, 32, 35, 64)


class Maker:
    """Makes one trial's tensors, each a view of memory that it can fill anew."""

    def __init__(self, rng, is_plain=False):
        self.rng = rng
        self.memory = []
        self._limits = []
        self._is_plain = is_plain  # then they are dense, of float32, and have no axis of one
        self._may_be_empty = not is_plain and rng.random() < 0.1
        self.shape = [self.size() for _ in range(2 if is_plain else rng.randint(0, 3))]
        if len(self.shape) == 3:
            self.shape[rng.randrange(3)] = rng.randint(1, 3)
        self.dim = rng.randrange(-len(self.shape), len(self.shape)) if self.shape else 0

    def size(self):
        if self._may_be_empty and self.flip():
            return 0
        return self.pick(5, *_SIZES)

    def flip(self):
        return self.rng.random() < 0.5

    def pick(self, plain, *others):
        return plain if self._is_plain else self.rng.choice([plain, *others])

    def dims(self):
        return [dim for dim in range(len(self.shape)) if self.flip()]

    def tensor(self, shape=None, dtypes=(torch.float32,), limit=None, is_written=False):
        shape = list(self.shape if shape is None else shape)
        order = list(range(len(shape)))
        steps = [self.pick(1, 1, 1, 2) for _ in shape]
        starts = [self.pick(0, 0, 0, 1) for _ in shape]
        if self.pick(False, False, True):
            self.rng.shuffle(order)
        own = [size if is_written else self.pick(size, *[size] * 9, min(size, 1)) for size in shape]
        sizes = [starts[axis] + own[axis] * steps[axis] for axis in order]
        self.memory.append(torch.zeros(sizes, dtype=self.pick(*dtypes)))
        self._limits.append(limit)
        view = self.memory[-1].permute([order.index(axis) for axis in range(len(shape))])
        parts = [slice(start, None, step) for start, step in zip(starts, steps, strict=True)]
        return view[tuple(parts)].expand(shape)

    def other(self, dtypes=(torch.float32,)):
        """A tensor that broadcasts to the trial's shape."""
        shape = [self.pick(size, size, 1) for size in self.shape]
        return self.tensor(shape[self.pick(0, 0, 1) :], dtypes)

    def operand(self, dtypes):
        return self.pick(self.other(dtypes), self.other(dtypes), 2, -0.3, True)

    def indices(self, count):
        shape = list(self.shape)
        limit = shape[self.dim] if shape else 1
        if shape:
            shape[self.dim] = count
        return self.tensor(shape, [torch.int64], max(limit, 1))

    def fill(self, share_of_odd):
        for memory, limit in zip(self.memory, self._limits, strict=True):
            if limit:
                memory.random_(limit)
            elif memory.is_floating_point():
                odd = ODD[torch.randint(len(ODD), memory.shape)]
                is_odd = torch.rand(memory.shape) < share_of_odd
                memory.copy_(torch.where(is_odd, odd, torch.randn(memory.shape)))
            else:
                memory.copy_(torch.randint(-3, 4, memory.shape))


def unary(function, *options, dtypes=ANY):
    return lambda m: (function, m.tensor(dtypes=dtypes), *(m.pick(*each) for each in options))


def piecewise(function):
    """At a NaN, torch's gradient depends on whether the entry falls in a whole vector."""
    return unary(lambda x: function(torch.where(x.isnan(), x.detach(), x)), dtypes=FLOATS)


def binary(function, dtypes=ANY):
    return lambda m: (function, m.tensor(dtypes=dtypes), m.operand(dtypes))


def ternary(function):
    return lambda m: (function, m.tensor(dtypes=FLOATS), m.other(), m.other())


def in_place(function):
    return lambda m: (function, m.tensor(dtypes=ANY, is_written=True), m.operand(ANY))


def along(function, dtypes=ANY):
    return lambda m: (function, m.tensor(dtypes=dtypes), m.dim, m.flip())


def over(function, dtypes=ANY):
    return lambda m: (function, m.tensor(dtypes=dtypes), m.dims(), m.flip())


def product(function, has_batch=False, has_bias=False):
    def make(m):
        batch = [m.pick(2, 1, 3)] * has_batch
        rows, depth, columns = (m.pick(m.size(), m.size(), m.size(), 100, 128) for _ in range(3))
        shapes = [[rows, depth], [depth, columns]]
        bias = [m.tensor(m.pick([columns], [rows, columns], [rows, 1]))] if has_bias else []
        return function, *bias, *(m.tensor([*batch, *shape]) for shape in shapes)

    return make


def loss(function, **options):
    def make(m):
        chosen = {name: m.pick(*values) for name, values in options.items()}
        chosen["reduction"] = m.pick("mean", "sum", "none")
        return lambda x, y: function(x, y, **chosen), m.tensor(dtypes=FLOATS), m.tensor()

    return make


def layer_norm(m):
    shape = m.shape[-m.pick(1, 2) :]
    weights = [m.pick(m.tensor(shape), None) for _ in range(2)]
    return functional.layer_norm, m.tensor(), shape, *weights, 0.1


def attention(m):
    batch, heads, queries, keys = (m.pick(2, 1, 3, 17) for _ in range(4))
    width = m.size()
    options = {"is_causal": m.flip(), "scale": m.pick(None, 0.3)}

    def attend(*tensors):
        return functional.scaled_dot_product_attention(*tensors, **options)

    return attend, *(m.tensor([batch, heads, length, width]) for length in (queries, keys, keys))


def adam(operator):
    def make(m):
        options = {"beta1": m.pick(0.9, 0.0, 0.4), "beta2": m.pick(0.999, 0.5), "eps": 1e-3}
        options |= {"weight_decay": m.pick(0.0, 0.1), "amsgrad": False, "maximize": False}

        @torch.no_grad()
        def step(vectors, count):
            weights, gradients, means, squares = (each.clone() for each in vectors)
            columns = [weights], [gradients], [means], [squares.abs_()], [], [count.float() + 1]
            operator(*columns, lr=torch.tensor(0.1), **options)
            return weights, means, squares

        return step, m.tensor([4, m.size()]), m.tensor([], [torch.int64], m.pick(3, 100_000))

    return make


def copy_each(x, y, source):
    with torch.no_grad():
        torch._foreach_copy_([x, y], [source * 2, source])
    return x


_PLAIN = (
    "abs all any argmax bitwise_not ceil clone exp expm1 floor isnan log log1p logical_not max "
    "mean min neg ones_like reciprocal relu round rsqrt sigmoid sign sqrt sum tanh trunc zeros_like"
)
_PAIRED = (
    "add sub mul div rsub maximum minimum clamp_min clamp_max bitwise_and bitwise_or eq ne lt le "
    "gt ge logical_and logical_or logical_xor"
)
_ACTIVATIONS = "gelu leaky_relu mish silu softplus"
_PIECEWISE = "elu selu hardtanh relu6"

# Each takes a `Maker`, and returns a function and its arguments.
USES = {
    **{name: unary(getattr(torch, name)) for name in _PLAIN.split()},
    **{name: binary(getattr(torch, name)) for name in _PAIRED.split()},
    **{name: unary(getattr(functional, name), dtypes=FLOATS) for name in _ACTIVATIONS.split()},
    **{name: piecewise(getattr(functional, name)) for name in _PIECEWISE.split()},
    **{
        f"{name} in place": in_place(getattr(torch.Tensor, f"{name}_"))
        for name in ("add", "mul", "div", "copy", "fill", "lt", "clamp_min", "logical_or")
    },
    **{
        f"{name} along": along(getattr(torch, name))
        for name in ("all", "any", "argmax", "argmin", "max", "min")
    },
    **{
        f"{name} over": over(getattr(torch, name))
        for name in ("amax", "amin", "logsumexp", "mean", "sum")
    },
    "add with a factor": binary(lambda x, y: torch.add(x, y, alpha=3)),
    "sub with a factor": binary(lambda x, y: torch.sub(x, y, alpha=3)),
    "floor division": binary(lambda x, y: torch.div(x, y, rounding_mode="floor"), FLOATS),
    "addcdiv": ternary(lambda *xs: torch.addcdiv(*xs, value=0.3)),
    "addcmul": ternary(lambda *xs: torch.addcmul(*xs, value=0.3)),
    "lerp": ternary(torch.lerp),
    "lerp by a number": lambda m: (torch.lerp, m.tensor(), m.other(), m.pick(0.005, 0.7, 1, 0)),
    "clamp": unary(torch.clamp, (-0.5, None, 1), (0.5, None, torch.inf)),
    "clamp by tensors": ternary(torch.clamp),
    "pow": unary(torch.pow, (2, 1, 3, 0.5, -0.5, -1, -2, 2.0, 1.5, 0)),
    "a number's power": unary(lambda x: 2**x),
    "elu of a slope": piecewise(lambda x: functional.elu(x, 0.3, inplace=True)),
    "gelu by tanh": unary(lambda x: functional.gelu(x, approximate="tanh"), dtypes=FLOATS),
    "a sharper softplus": unary(functional.softplus, (2, 0.5), (1, 20), dtypes=FLOATS),
    "to": unary(torch.Tensor.to, (torch.int64, *ANY)),
    "sum in another dtype": unary(lambda x, to: x.sum(dtype=to), ANY),
    "a long sum": lambda m: (torch.sum, m.tensor([m.pick(5000, 70_001), m.pick(1, 3)]), 0),
    "norm": lambda m: (torch.linalg.vector_norm, m.tensor(), m.pick(2, 1), m.dims() or None),
    "dot": lambda m: (torch.dot, *(m.tensor(m.shape[:1], FLOATS) for _ in range(2))),
    "softmax": lambda m: (torch.softmax, m.tensor(dtypes=FLOATS), m.dim),
    "log_softmax": lambda m: (torch.log_softmax, m.tensor(dtypes=FLOATS), m.dim),
    "where": lambda m: (torch.where, m.other([torch.bool]), m.tensor(dtypes=ANY), m.operand(ANY)),
    "masked_fill": lambda m: (torch.masked_fill, m.tensor(dtypes=ANY), m.other([torch.bool]), 2),
    "fills": unary(lambda x: (x + x.new_zeros(x.shape), x * torch.full_like(x, 2))),
    "fills that change": unary(
        lambda x: [
            torch.zeros(x.shape).add_(x),
            torch.ones(x.shape).add_(x),
            torch.full(x.shape, 0.5).add_(x),
            *(make(x).add_(x) for make in (torch.zeros_like, torch.ones_like)),
            torch.full_like(x, 3).add_(x),
            x.new_zeros(x.shape).add_(x),
            x.clone().zero_().add_(x),
        ]
    ),
    "copies": lambda m: (
        copy_each,
        *(m.tensor(dtypes=ANY, is_written=True) for _ in range(2)),
        m.tensor(dtypes=ANY),
    ),
    "cat": lambda m: (lambda *xs: torch.cat(xs, m.dim), m.tensor(dtypes=ANY), m.tensor()),
    "stack": lambda m: (lambda *xs: torch.stack(xs, m.dim), m.tensor(dtypes=ANY), m.tensor()),
    "select": lambda m: (lambda x, at: x.select(m.dim, at) * 2, m.tensor(), m.pick(0, -1)),
    "slice": unary(
        lambda x, part: x[..., part] * 2, (slice(1, None), slice(-3, -1), slice(0, 9, 2))
    ),
    "gather": lambda m: (torch.gather, m.tensor(dtypes=ANY), m.dim, m.indices(m.pick(1, 4))),
    "scatter": lambda m: (torch.scatter, m.tensor(dtypes=ANY), m.dim, m.indices(1), 2),
    "scatter a tensor": lambda m: (
        lambda x, index: x.scatter(m.dim, index, x.narrow(m.dim, 0, 1) * 2),
        m.tensor(),
        m.indices(1),
    ),
    "one_hot": lambda m: (functional.one_hot, m.tensor(dtypes=[torch.int64], limit=3), 3),
    "mm": product(torch.mm),
    "addmm": product(torch.addmm, has_bias=True),
    "addmm with factors": product(lambda *xs: torch.addmm(*xs, beta=0, alpha=2), has_bias=True),
    "bmm": product(torch.bmm, has_batch=True),
    "baddbmm": product(torch.baddbmm, has_batch=True, has_bias=True),
    "mse_loss": loss(functional.mse_loss),
    "smooth_l1_loss": loss(functional.smooth_l1_loss, beta=(1.0, 0.3, 0.0)),
    "layer_norm": layer_norm,
    "attention": attention,
    "adam": adam(aten._fused_adam_),
    "adamw": adam(aten._fused_adamw_),
}
