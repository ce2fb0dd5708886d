"""The rest of the eager costs: everything small that a program does between its ops.

Frameworks spell most of these differently, so a workload gives each one's own way to `idiom`.
"""

import itertools

import numpy as np
from contenders import idiom
from workloads import GROUPS, Data, workload

GROUPS["overheads"] = {}
overhead = workload("overheads")


def _square(c):
    return Data(c).normal(2, 2)


def _sum_of_square(c):
    return lambda p: c.sum(p[0] @ p[0])


# Making tensors.


def _constant(c, value):
    return idiom(
        c,
        tf=lambda tf: lambda: tf.constant(value),
        jnp=lambda jnp: lambda: jnp.array(value),
        torch=lambda torch: lambda: torch.tensor(value),
    )


def _converted(c, value):
    return idiom(
        c,
        tf=lambda tf: lambda: tf.convert_to_tensor(value),
        jnp=lambda jnp: lambda: jnp.asarray(value),
        torch=lambda torch: lambda: torch.as_tensor(value),
    )


@overhead
def constant_float(c, n):
    return _constant(c, 42.0)


@overhead
def constant_int(c, n):
    return _constant(c, 42)


@overhead
def constant_list_2x2(c, n):
    return _constant(c, [[1.0, 2.0], [3.0, 4.0]])


@overhead
def constant_list_1000(c, n):
    return _constant(c, list(range(n(1000))))


@overhead
def constant_array_2x2(c, n):
    return _constant(c, np.eye(2, dtype=np.float32))


@overhead
def constant_array_100x784(c, n):
    return _constant(c, np.random.default_rng(0).random((n(100), 784), np.float32))


@overhead
def constant_with_dtype(c, n):
    return idiom(
        c,
        tf=lambda tf: lambda: tf.constant([1, 2, 3], dtype=tf.float32),
        jnp=lambda jnp: lambda: jnp.array([1, 2, 3], dtype=jnp.float32),
        torch=lambda torch: lambda: torch.tensor([1, 2, 3], dtype=torch.float32),
    )


@overhead
def convert_float(c, n):
    return _converted(c, 42.0)


@overhead
def convert_list(c, n):
    return _converted(c, [1, 2, 3])


@overhead
def convert_array(c, n):
    return _converted(c, np.eye(2, dtype=np.float32))


@overhead
def convert_tensor(c, n):
    return _converted(c, _square(c))


@overhead
def zeros_2x2(c, n):
    def make(module):
        return lambda: module.zeros((2, 2))

    return idiom(c, tf=make, jnp=make, torch=make)


@overhead
def zeros_like_2x2(c, n):
    m = _square(c)
    return lambda: c.zeros_like(m)


@overhead
def identity(c, n):
    m = _square(c)
    return idiom(c, tf=lambda tf: lambda: tf.identity(m), torch=lambda _: lambda: m.view_as(m))


# Reading them.


@overhead
def index_element(c, n):
    m = Data(c).normal(4, 4)
    return lambda: m[1, 2]


@overhead
def index_slice(c, n):
    m = Data(c).normal(4, 4)
    return lambda: m[1:3]


@overhead
def index_columns(c, n):
    m = Data(c).normal(4, 4)
    return lambda: m[:, :2]


@overhead
def index_moving_slice(c, n):
    """Minibatches of a table whose rows are alike, so that every call has the same result."""
    table = c.array(np.tile(np.arange(8, dtype=np.float32), (1024, 1)))
    starts = itertools.cycle(range(0, 1024, 16))
    return lambda: table[(start := next(starts)) : start + 16]


@overhead
def index_by_tensor(c, n):
    m, index = Data(c).normal(4, 4), c.array(np.array(1, np.int32))
    return lambda: m[index]


@overhead
def index_by_numpy_scalar(c, n):
    m, index = Data(c).normal(4, 4), np.int64(1)
    return lambda: m[index]


@overhead
def index_by_array(c, n):
    m, rows = Data(c).normal(4, 4), np.array([3, 0, 2], np.int32)

    def subscript(_):
        return lambda: m[rows]

    return idiom(c, tf=lambda tf: lambda: tf.gather(m, rows), jnp=subscript, torch=subscript)


@overhead
def equal_2x2(c, n):
    a, b = _square(c), _square(c)
    return lambda: a == b


@overhead
def read_memoryview(c, n):
    m = _square(c)

    def view(_):
        return lambda: memoryview(m * m)

    return idiom(c, tf=view, jnp=view)


@overhead
def read_numpy(c, n):
    m = _square(c)

    def method(_):
        return lambda: (m * m).numpy()

    return idiom(c, tf=method, jnp=lambda _: lambda: np.asarray(m * m), torch=method)


@overhead
def read_float(c, n):
    m = _square(c)
    return lambda: float(c.sum(m))


# Products and lookups.


@overhead
def matmul_transpose_b(c, n):
    m = _square(c)

    def transposed(_):
        return lambda: m @ m.T

    return idiom(
        c, tf=lambda tf: lambda: tf.matmul(m, m, transpose_b=True), jnp=transposed, torch=transposed
    )


@overhead
def tensordot_2x2(c, n):
    def product(module):
        return lambda: module.tensordot(m, m, [[1], [0]])

    m = _square(c)
    return idiom(c, tf=product, jnp=product, torch=product)


def _embedding(c, n):
    d = Data(c)
    return d.normal(n(10_000), 64), c.array(d.rng.integers(n(10_000), size=32, dtype=np.int32))


@overhead
def embedding_lookup(c, n):
    table, ids = _embedding(c, n)
    return idiom(
        c,
        tf=lambda tf: lambda: tf.nn.embedding_lookup(table, ids),
        jnp=lambda jnp: lambda: jnp.take(table, ids, axis=0),
        F=lambda functional: lambda: functional.embedding(ids, table),
    )


def _rows_of_gradient(tf, lookup, table):
    """The values of the IndexedSlices that a lookup gives, which `c.grad` would make dense."""
    with tf.GradientTape() as tape:
        tape.watch(table)
        total = tf.reduce_sum(tf.tanh(lookup(table)))
    return tape.gradient(total, table).values


@overhead
def embedding_lookup_grad(c, n):
    """The gradient of the rows that were looked up. JAX has only that of the whole table."""

    def slices(tf):
        return lambda: _rows_of_gradient(tf, lambda x: tf.nn.embedding_lookup(x, ids), table)

    def sparse(functional):
        f = c.grad(lambda p: c.sum(c.tanh(functional.embedding(ids, p[0], sparse=True))))
        return lambda: f([table])[0]._values()

    table, ids = _embedding(c, n)
    return idiom(c, tf=slices, F=sparse)


# Sparse tensors, which only TensorFlow has in this form.


def _sparse(c, tf, rows, columns, per_row, values):
    """A matrix in row-major order, with a few entries in each row."""
    rng = Data(c).rng
    picked = [np.sort(rng.choice(columns, min(per_row, columns), False)) for _ in range(rows)]
    indices = [[row, column] for row, some in enumerate(picked) for column in some]
    return tf.SparseTensor(indices, values(rng, len(indices)), [rows, columns])


def _bags(c, tf, n):
    """A table, and the function that averages 32 weighted bags of 8 of its rows."""
    ids = _sparse(c, tf, 32, 8, 8, lambda rng, count: rng.integers(n(10_000), size=count))
    weights = ids.with_values(np.linspace(0.5, 2, 256, dtype=np.float32))
    table = Data(c).normal(n(10_000), 64)
    return table, lambda table: tf.nn.embedding_lookup_sparse(table, ids, weights, "mean")


@overhead
def embedding_lookup_sparse(c, n):
    def make(tf):
        table, lookup = _bags(c, tf, n)
        return lambda: lookup(table)

    return idiom(c, tf=make)


@overhead
def embedding_lookup_sparse_grad(c, n):
    """TensorFlow merges the rows of equal ids, so the result is what the gradient's rows sum to."""

    def make(tf):
        table, lookup = _bags(c, tf, n)
        return lambda: c.sum(_rows_of_gradient(tf, lookup, table), 0)

    return idiom(c, tf=make)


def _graph(c, tf, n):
    """The weighted edges of a graph with 4 for each node, and 16 features of each node."""
    edges = _sparse(c, tf, n(256), n(256), 4, lambda rng, count: rng.random(count, np.float32))
    return edges, Data(c).normal(n(256), 16)


@overhead
def sparse_dense_matmul(c, n):
    def make(tf):
        edges, features = _graph(c, tf, n)
        return lambda: tf.sparse.sparse_dense_matmul(edges, features)

    return idiom(c, tf=make)


@overhead
def sparse_dense_matmul_grad(c, n):
    def make(tf):
        edges, features = _graph(c, tf, n)
        f = c.grad(lambda p: c.sum(c.tanh(tf.sparse.sparse_dense_matmul(edges, p[1]))))
        return lambda: f([edges.values, features])

    return idiom(c, tf=make)


# Variables. Every update leaves the same value, however often it is timed.


@overhead
def variable_read(c, n):
    m = _square(c)
    return idiom(
        c,
        tf=lambda tf: tf.Variable(m).read_value,
        torch=lambda torch: torch.nn.Parameter(m).detach,
    )


@overhead
def variable_multiply(c, n):
    m = _square(c)
    v = idiom(c, tf=lambda tf: tf.Variable(m), torch=lambda torch: torch.nn.Parameter(m))
    return lambda: v * m


def _variable(c, value):
    return idiom(c, tf=lambda tf: tf.Variable(value), torch=lambda _: value.clone())


@overhead
def variable_assign(c, n):
    m = _square(c)
    v = _variable(c, c.zeros_like(m))
    return idiom(c, tf=lambda _: lambda: v.assign(m), torch=lambda _: lambda: v.copy_(m))


@overhead
def variable_add_and_subtract(c, n):
    step = c.array(np.eye(2, dtype=np.float32))
    v = _variable(c, step)
    add, subtract = idiom(
        c, tf=lambda _: (v.assign_add, v.assign_sub), torch=lambda _: (v.add_, v.sub_)
    )

    def run():
        add(step)
        return subtract(step)

    return run


# Functions.


def _function(c, f, options):
    """TensorFlow's function with `options(tf)`. JAX compiles for each shape without being told."""
    return idiom(
        c,
        tf=lambda tf: tf.function(f, autograph=False, **options(tf)),
        jax=lambda jax: jax.jit(f),
    )


@overhead
def function_with_signature(c, n):
    m = _square(c)
    f = _function(c, lambda m: m @ m, lambda tf: {"input_signature": [tf.TensorSpec([None, 2])]})
    return lambda: f(m)


@overhead
def function_reduce_retracing(c, n):
    inputs = [Data(c).normal(size) for size in (2, 3, 4)]
    f = _function(c, lambda x: x * x, lambda _: {"reduce_retracing": True})
    return lambda: [f(x) for x in inputs]


@overhead
def function_with_nest(c, n):
    m = _square(c)
    f = c.compile(lambda pair, named: pair[0] @ pair[1] + named["bias"])
    return lambda: f((m, m), named={"bias": m})


@overhead
def function_nested_calls(c, n):
    m, inner = _square(c), c.compile(lambda m: m @ m)
    outer = c.compile(lambda m: inner(m) + inner(m + 1.0))
    return lambda: outer(m)


@overhead
def function_with_variable(c, n):
    m = _square(c)
    v = _variable(c, m)
    f = c.compile(lambda m: v @ m)
    return lambda: f(m)


# Tapes and forward mode.


@overhead
def tape_enter_and_leave(c, n):
    m = _square(c)
    recording = idiom(c, tf=lambda tf: tf.GradientTape, torch=lambda torch: torch.enable_grad)

    def run():
        with recording():
            return m

    return run


@overhead
def tape_around_function(c, n):
    m, f = _square(c), c.grad(c.compile(_sum_of_square(c)))
    return lambda: f([m])


@overhead
def tape_in_function(c, n):
    m, f = _square(c), c.compile(c.grad(_sum_of_square(c)))
    return lambda: f([m])


@overhead
def forward_2x2(c, n):
    m, f = _square(c), _sum_of_square(c)
    return lambda: c.jvp(f, [m], [m])


@overhead
def forward_around_function(c, n):
    m, f = _square(c), c.compile(_sum_of_square(c))
    return lambda: c.jvp(f, [m], [m])


@overhead
def forward_in_function(c, n):
    m, f = _square(c), c.compile(lambda m, tangent: c.jvp(_sum_of_square(c), [m], [tangent]))
    return lambda: f(m, m)


# Shapes that change.


@overhead
def growing_loop(c, n):
    """A cache that gains a row at every step, as in decoding. The first call meets each shape."""
    first = Data(c).normal(1, 16)

    def run():
        cache = row = first
        for _ in range(n(32)):
            row = c.tanh(c.sum(cache * row, 0))[None]
            cache = c.concat([cache, row], 0)
        return cache

    return run


@overhead
def new_shape_every_call(c, n):
    """Zeros of ever new lengths follow the data, so no cache helps and the sum stays the same."""
    longest = 4096
    padded = np.pad(np.arange(8, dtype=np.float32), (0, longest))
    lengths = itertools.cycle(range(8, longest))
    return lambda: c.sum(c.tanh(c.array(padded[: next(lengths)]) * 0.5))
