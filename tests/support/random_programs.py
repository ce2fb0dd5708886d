"""Seeded random graphs of primitives, for comparing a back end with the NumPy oracle."""

import math

import numpy as np

from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.interpreter import interpret
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import TensorType
from tapeflow._src.primitives import arithmetic, layout, reductions, transcendental
from tapeflow._src.primitives.constants import iota
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import add, cast, select
from tapeflow._src.primitives.indexing import gather, scatter
from tapeflow._src.primitives.windows import Window, overlap_add, windows

SMALL = (0, 1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 33)
LARGE = (1, 2, 3, 8, 13, 24, 32, 50, 64, 100, 131, 700)


class RandomProgram:
    """Grows a graph one step at a time. Values stay near 1, so that one tolerance serves."""

    def __init__(self, seed, sizes=SMALL, limit=4000, steps=14):
        self.rng, self.sizes, self.limit = np.random.default_rng(seed), sizes, limit
        self.dtype = self.pick([dtypes.float32, dtypes.float32, dtypes.float64])
        self.arrays, self.values = [], []
        kinds = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        with Trace() as self.trace:
            self.values.append(self.fresh(self.shape()))
            while len(self.values) <= steps:
                x = self.values[-1] if self.rng.random() < 0.6 else self.pick(self.values)
                result = self.pick(kinds)(x)
                if result is not None and result.type.size <= limit and len(result.dims) <= 6:
                    self.values.append(result)
            self.graph = self.trace.graph(
                [self.values[-1], *(self.pick(self.values) for _ in "ab")]
            )

    def check(self, run):
        """Compares run(*tensors) with the oracle."""
        actual = run(*map(from_numpy, self.arrays))
        tolerance = 2e-4 if self.dtype is dtypes.float32 else 1e-11
        for got, want in zip(actual, interpret(self.graph, self.arrays), strict=True):
            assert got.dims == want.shape and got.dtype.numpy == want.dtype
            np.testing.assert_allclose(
                to_numpy(got), want, tolerance, tolerance, err_msg=self.graph
            )

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def subset(self, count):
        return [axis for axis in range(count) if self.rng.random() < 0.5]

    def shape(self, rank=None):
        while True:
            dims = [self.pick(self.sizes) for _ in range(rank or self.rng.integers(5))]
            if math.prod(dims) <= self.limit:
                return dims

    def given(self, array):
        self.arrays.append(np.asarray(array))
        return self.trace.placeholder(TensorType(dtypes.as_dtype(array.dtype), array.shape))

    def fresh(self, dims):
        return self.given(self.rng.uniform(-1, 1, dims).astype(self.dtype.numpy))

    def partner(self, x):
        """An old or new value that broadcasts with `x`."""
        alike = [y for y in self.values if y.dims == x.dims]
        if self.rng.random() < 0.5:
            return self.pick(alike)
        dims = [n if self.rng.random() < 0.7 else 1 for n in x.dims]
        return self.fresh(dims[self.rng.integers(len(dims) + 1) :])

    def step_unary(self, x):
        t = transcendental
        options = [t.tanh, t.sigmoid, t.sin, arithmetic.neg, arithmetic.relu, arithmetic.absolute]
        options += [lambda v: t.exp(t.tanh(v)), lambda v: t.log(add(arithmetic.mul(v, v), 1))]
        return self.pick(options)(x)

    def step_binary(self, x):
        options = [add, arithmetic.sub, arithmetic.mul, arithmetic.mul_no_nan, arithmetic.maximum]
        return self.pick(options)(x, self.partner(x))

    step_another_binary = step_binary

    def step_select(self, x):
        # The condition is an input, so that rounding cannot flip it.
        return select(arithmetic.less(self.fresh(x.dims[-1:]), 0), x, self.partner(x))

    def step_positions(self, x):
        ramp = cast(layout.reshape(iota(x.type.size), x.dims), x.dtype)
        return add(x, arithmetic.mul(ramp, 1 / (x.type.size + 1)))

    def step_reduce(self, x):
        axes = self.subset(len(x.dims))
        count = math.prod(x.dims[axis] for axis in axes)
        if count and self.rng.random() < 0.3:
            return self.pick([reductions.reduce_max, reductions.reduce_min])(x, axes)
        return arithmetic.mul(
            reductions.reduce_sum(x, axes, self.pick([False, True])), 1 / (count + 1)
        )

    def step_permute(self, x):
        return layout.permute(x, self.rng.permutation(len(x.dims)).tolist())

    def step_reshape(self, x):
        dims = self.rng.permutation(np.array(x.dims, int)).tolist()
        cut = self.rng.integers(len(dims) + 1)
        return layout.reshape(
            x, self.pick([dims, [math.prod(dims[:cut]), *dims[cut:]], [1, *dims]])
        )

    def step_broadcast(self, x):
        return layout.broadcast(x, [self.pick([1, 3]), *(2 if n == 1 else n for n in x.dims)])

    def step_slice(self, x):
        ends = [[self.pick([None, int(self.rng.integers(n + 1))]) for _ in "ab"] for n in x.dims]
        slices = [slice(*pair, self.pick([1, 1, 1, 2, -1])) for pair in ends]
        ranges = [range(*s.indices(n)) for s, n in zip(slices, x.dims, strict=True)]
        if not all(ranges):
            return None
        return layout.slice(
            x, [*map(len, ranges)], [r.start for r in ranges], [r.step for r in ranges]
        )

    def step_pad(self, x):
        starts, steps = ([self.pick(c) for _ in x.dims] for c in ([0, 0, 1, 2], [1, 1, 1, 2]))
        dims = [
            a + n * s + self.pick([0, 1]) for a, n, s in zip(starts, x.dims, steps, strict=True)
        ]
        return layout.pad(x, dims, starts, steps, self.pick([0, 0, 0.5]))

    def step_concat(self, x):
        parts = [x, layout.broadcast(self.partner(x), x.dims)]
        return layout.concat(parts, int(self.rng.integers(len(x.dims)))) if x.dims else None

    def step_contract(self, x):
        left = list(range(len(x.dims)))
        shared, own = self.subset(len(left)), self.shape(self.pick([1, 1, 2]))
        summed = [label for label in shared if self.rng.random() < 0.7]
        sizes = dict(enumerate([*x.dims, *own]))
        right = self.rng.permutation([*shared, *range(len(left), len(sizes))]).tolist()
        out = self.rng.permutation([label for label in sizes if label not in summed]).tolist()
        if math.prod(sizes[label] for label in right) > self.limit:
            return None
        y = self.fresh([sizes[label] for label in right])
        scale = (1 + math.prod(sizes[label] for label in summed)) ** -0.5
        return arithmetic.mul(contract(x, y, left, right, self.pick([out, sorted(out)])), scale)

    step_another_contract = step_contract

    def step_windows(self, x):
        if not x.dims or 0 in x.dims:
            return None
        axis = int(self.rng.integers(len(x.dims)))
        spatial = x.dims[axis : axis + self.pick([1, 2])]
        dilations = tuple(self.pick([1, 1, 2]) for _ in spatial)
        sizes = [self.pick([1, 2, 3]) for _ in spatial]
        sizes = tuple(
            min(k, (n - 1) // d + 1) for k, n, d in zip(sizes, spatial, dilations, strict=True)
        )
        window = Window(axis, sizes, tuple(self.pick([1, 1, 2, 3]) for _ in spatial), dilations)
        seen = windows(x, window)
        return self.pick([seen, overlap_add(transcendental.tanh(seen), window, x.dims)])

    def step_index(self, x):
        if not x.dims or 0 in x.dims:
            return None
        axis = int(self.rng.integers(len(x.dims)))
        batch = int(self.rng.integers(axis + 1))
        dims = [*x.dims[:batch], *self.pick([[], [self.pick(SMALL)], [2, 3]])]
        indices = self.given(
            self.rng.integers(x.dims[axis], size=dims, dtype=self.pick(["i4", "i8"]))
        )
        picked = gather(x, indices, axis, batch)
        how = self.pick([None, "add", "max", "set"])
        return scatter(x, indices, transcendental.tanh(picked), how, axis, batch) if how else picked
