"""Sparse Jacobians and Hessians, against dense ones and finite differences."""

import numpy as np
import pytest
import scipy.sparse

import tapeflow as tf
from tapeflow._src.transforms.sparsity import analysis, assembly, detection, facts
from tapeflow._src.transforms.sparsity.coloring import Entries, color, color_symmetric

sparse_jacobian, sparse_hessian = tf.func.sparse_jacobian, tf.func.sparse_hessian
N = 6
X = tf.constant(np.random.default_rng(0).uniform(0.5, 1.5, N))
EYE = np.eye(N, dtype=bool)
DENSE = np.ones((N, N), bool)
ORDER = np.array([2, 0, 5, 5, 1, 3])
ORDER_TENSOR = tf.constant(ORDER)


def band(*offsets):
    return sum(np.eye(N, k=k) for k in offsets) > 0


def dense(x):
    return tf.nest.map_structure(lambda block: tf.sparse.to_dense(block).numpy(), x)


def found(f, *args):
    return sparse_jacobian(f).pattern(*args).to_scipy().toarray()


def close(actual, expected):
    for a, b in zip(tf.nest.flatten(actual), tf.nest.flatten(expected), strict=True):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=1e-10, atol=1e-12)


def shifted(x):
    return tf.pad(x[1:], [[0, 1]], constant_values=1)


def chain(x):
    return x * x * shifted(x)


CHAIN = np.diag(2 * X * shifted(X)) + np.diag(X[:-1] ** 2, 1)


def counted_loop(x):
    return tf.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, chain(y)), (0, x))[1]


def open_loop(x):
    def step(y):
        return (y * tf.reshape(tf.reverse(tf.reshape(y, [3, 2]), [1]), [N]) + 1,)

    return tf.while_loop(lambda y: tf.reduce_sum(y) < 50, step, (x,))[0]


def written_by_index(x, dynamic_size=False):
    rows = tf.TensorArray(x.dtype, 0 if dynamic_size else N, dynamic_size=dynamic_size)
    for i in tf.range(N):
        rows = rows.write(i, x[i] * x[(i + 2) % N])
    return rows.stack()


@tf.custom_gradient
def other_gradient(x):
    return tf.sin(x), lambda upstream: tf.pad(upstream[1:], [[0, 1]]) * x


@tf.custom_gradient
def clipped_gradient(x):
    return tf.identity(x), lambda upstream: tf.clip_by_value(upstream, -0.25, 0.25)


def convolved(x):
    taps = np.array([1.0, 0.0, 2.0]).reshape(3, 1, 1)
    return tf.nn.conv1d(x[None, :, None], taps, 1, "SAME")[0, :, 0]


def solved_in_pairs(x):
    pairs = tf.reshape(x, [3, 2, 1])
    return tf.reshape(tf.linalg.solve(pairs * np.ones(2) + 4 * np.eye(2), pairs), [N])


PAIRS = np.kron(np.eye(3), np.ones((2, 2))) > 0
MATRIX = tf.sparse.from_dense(band(0, -2) * 2.0)
CASES = {
    "chain": (chain, band(0, 1)),
    "gather": (lambda x: tf.gather(x, ORDER) ** 2, EYE[ORDER]),
    "gather by a tensor": (lambda x: tf.gather(x, ORDER_TENSOR), EYE[ORDER]),
    "gather by the data": (lambda x: tf.gather(x, tf.argsort(x)), DENSE),
    "segments": (lambda x: tf.math.unsorted_segment_sum(x, ORDER, N), EYE[ORDER].T),
    "overwriting": (
        lambda x: tf.tensor_scatter_nd_update(x, [[0]], x[5:]),
        EYE[[5, 1, 2, 3, 4, 5]],
    ),
    "banded matrix": (lambda x: tf.linalg.matvec(band(-1, 1) * 1.0, x), band(-1, 1)),
    "sparse matrix": (lambda x: tf.sparse.sparse_dense_matmul(MATRIX, x[:, None]), band(0, -2)),
    "convolution": (convolved, band(-1, 1)),
    "constant mask": (lambda x: tf.where(ORDER > 2, x, 1), np.diag(ORDER > 2)),
    "boolean mask": (lambda x: tf.boolean_mask(x * x, ORDER > 2), EYE[ORDER > 2]),
    "mask from data": (lambda x: tf.where(x > 1, x, shifted(x)), band(0, 1)),
    "branch": (
        lambda x: tf.cond(x[0] > 9, lambda: chain(x), lambda: x[::-1]),
        band(0, 1) | EYE[::-1],
    ),
    "counted loop": (counted_loop, band(0, 1, 2)),
    "open loop": (open_loop, PAIRS),
    "scan": (lambda x: tf.scan(lambda a, b: a * b, x), np.tril(DENSE)),
    "map": (lambda x: tf.map_fn(tf.sin, x), EYE),
    "tensor array": (written_by_index, band(0, 2, 2 - N)),
    "growing array": (lambda x: written_by_index(x, True), band(0, 2, 2 - N)),
    "cumsum": (lambda x: tf.cumsum(x, reverse=True), np.triu(DENSE)),
    "batched solve": (solved_in_pairs, PAIRS),
    "stopped": (lambda x: x * tf.stop_gradient(tf.reduce_sum(x)) + tf.floor(x[0]), EYE),
    "custom gradient": (other_gradient, band(-1)),
    "clipped gradient": (lambda x: chain(clipped_gradient(x)), band(0, 1)),
    "complex inside": (lambda x: tf.math.imag(tf.complex(x, shifted(x)) ** 2 * 1j), band(0, 1)),
    "constant": (lambda x: tf.ones([N], x.dtype), ~DENSE),
}


@pytest.mark.parametrize("name", CASES)
def test_patterns_are_tight_and_values_are_those_of_the_dense_jacobian(name):
    f, pattern = CASES[name]
    np.testing.assert_array_equal(found(f, X), pattern)
    both = tf.function(lambda x: (sparse_jacobian(f)(x), tf.func.jacrev(f)(x)))
    sparse, expected = both(X)
    close(dense(sparse), expected)


def test_a_callback_counts_as_dense_and_runs_once():
    calls = []

    def square(x):
        calls.append(1)
        return x * x

    def f(x):
        return tf.ensure_shape(tf.py_function(square, [x], x.dtype), [N])

    assert found(f, X).all() and not calls
    with pytest.warns(RuntimeWarning, match="cannot vectorize"):
        close(dense(sparse_jacobian(f)(X)), np.diag(2 * X))
    assert len(calls) == 1


def test_a_pattern_holds_for_all_values_of_variables_arguments_and_float_tensors():
    weights, index, zeros = tf.Variable(np.zeros(N)), tf.Variable(0), tf.zeros([N], tf.float64)
    np.testing.assert_array_equal(found(lambda x: x * weights + shifted(x) * zeros, X), band(0, 1))
    assert found(tf.gather, X, ORDER).all()
    jacobian = tf.function(sparse_jacobian(lambda x: x[index] * x * weights))
    assert not dense(jacobian(X)).any()
    weights.assign(np.ones(N)), index.assign(4)
    close(dense(jacobian(X)), X[4] * EYE + np.outer(X, EYE[4]))


def test_patterns_are_cached_by_the_graph_and_its_indices(monkeypatch):
    entries, calls = detection.Function.entries, []
    monkeypatch.setattr(detection.Function, "entries", lambda f: calls.append(1) or entries(f))
    order = tf.constant([1, 0])
    jacobian = sparse_jacobian(lambda x: tf.gather(x, order) * 17)
    close(dense(jacobian(X)), dense(jacobian(X + 1)))
    assert len(calls) == 1
    order = tf.constant([4, 2])
    close(dense(jacobian(X)), 17.0 * EYE[[4, 2]])


def arrow(x):
    return tf.concat([[tf.reduce_sum(x * x)], x[1:] ** 3 * x[0]], 0)


def test_the_mode_is_the_cheaper_one_or_both():
    x = tf.ones([50])
    for f, products in [
        (lambda x: x * x[0], "2 forward and 0 reverse"),
        (lambda x: tf.reduce_sum(tf.reshape(x, [5, 10]), 1), "0 forward and 1 reverse"),
        (arrow, "2 forward and 1 reverse"),
    ]:
        assert products in repr(sparse_jacobian(f).pattern(x))
    for mode in ("auto", "forward", "reverse"):
        close(dense(sparse_jacobian(arrow, mode=mode, chunk_size=4)(X)), tf.func.jacfwd(arrow)(X))


def stencil(u):
    p = tf.pad(u, [[1, 1], [1, 1]])
    return p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:] - 4 * u + tf.exp(u)


def test_a_stencil_on_a_million_unknowns_takes_few_colours_and_linear_work(monkeypatch):
    members, stored = facts.Pool.members, []

    def counting(pool, sets):
        stored.append(facts._native.stored_members(pool._sets))
        return members(pool, sets)

    monkeypatch.setattr(facts.Pool, "members", counting)
    monkeypatch.setattr(facts, "_COLLECT_FROM", 2**31)
    for n in (100, 1000):
        pattern = sparse_jacobian(stencil).pattern(tf.zeros([n, n]))
        assert pattern.nnz == 5 * n * n - 4 * n and pattern.num_colors <= 7
    assert stored[1] < 105 * stored[0]


def test_long_loops_end_early_and_sets_that_are_freed_change_nothing(monkeypatch):
    def f(x, steps=10**9, step=tf.sin):
        return tf.while_loop(lambda i, y: i < steps, lambda i, y: (i + 1, step(y)), (0, x))[1]

    monkeypatch.setattr(analysis, "_MOST_STEPS", 10**9)
    monkeypatch.setattr(facts, "_COLLECT_FROM", 0)
    np.testing.assert_array_equal(found(f, X), EYE)
    spread = found(lambda x: f(x, 40, chain), tf.ones([60]))
    np.testing.assert_array_equal(spread, np.triu(np.tril(np.ones((60, 60)), 40)))


@pytest.mark.parametrize("seed", range(8))
def test_every_entry_can_be_read_from_its_colouring(seed):
    rng = np.random.default_rng(seed)
    n = 150
    mask = rng.random((n, n)) < [0.01, 0.03, 0.3, 0.01][seed % 4]
    mask[: seed % 3], mask[:, : seed % 2] = True, True
    matrix = mask * rng.normal(size=(n, n))
    ways = [
        (matrix, lambda e, mode=mode: color(e, mode)) for mode in ("auto", "forward", "reverse")
    ]
    for a, method in [*ways, (matrix + matrix.T, color_symmetric)]:
        coloring = method(Entries(*np.nonzero(a), a.shape))
        products = [a @ (coloring.column_colors == c) for c in range(coloring.forward)]
        products += [(coloring.row_colors == c) @ a for c in range(coloring.reverse)]
        np.testing.assert_array_equal(np.concatenate(products)[coloring.places], a[a != 0])


def energy(x):
    return tf.reduce_sum(chain(x)) + x[0] * tf.reduce_sum(tf.sin(x)) + tf.reduce_sum(x)


def springs(x):
    stretch = tf.gather(x, ORDER_TENSOR) - 0.3 * x[::-1]
    return tf.reduce_sum(tf.sqrt(1 + stretch * stretch))


@pytest.mark.parametrize("mode", ["forward", "reverse"])
def test_entries_are_assembled_from_local_slopes(mode, monkeypatch):
    call, calls = assembly.Assembly.__call__, []
    monkeypatch.setattr(assembly.Assembly, "__call__", lambda *a: calls.append(1) or call(*a))
    u, force = tf.reshape(X, [2, 3]), tf.func.grad(springs)
    close(dense(sparse_jacobian(stencil, mode=mode)(u)), tf.func.jacfwd(stencil)(u))
    close(dense(sparse_jacobian(force, mode=mode)(X)), tf.func.jacfwd(force)(X))
    assert len(calls) == 2


def test_assembly_takes_known_factors_and_like_slopes_together():
    scale = np.linspace(-2.0, 2.0, 5)  # One of them is zero.

    def valley(x):
        return tf.reduce_sum(scale * 100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    close(dense(sparse_hessian(valley)(X)), tf.func.hessian(valley)(X))


def test_hessians_use_symmetry():
    close(dense(sparse_hessian(energy)(X)), tf.func.hessian(energy)(X))
    pattern = sparse_hessian(energy).pattern(tf.ones([500]))
    assert pattern.num_colors == 4 and pattern.nnz == 5 * 500 - 6
    assert sparse_hessian(lambda x: tf.reduce_sum(3 * x)).pattern(X).nnz == 0


def test_the_hessian_of_a_custom_gradient_need_not_be_symmetric():
    @tf.custom_gradient
    def f(x):
        return tf.reduce_sum(x), lambda upstream: upstream * chain(x)

    close(dense(sparse_hessian(f)(X)), CHAIN)


@pytest.mark.parametrize("share", [0, 1])
def test_a_custom_gradient_that_leaves_out_its_upstream_gradient_is_refused(share):
    @tf.custom_gradient
    def f(x):
        return x * x, lambda upstream: x + upstream * x if share else 2 * x

    jacobian = sparse_jacobian(f, mode="reverse")
    for call in (jacobian, tf.function(jacobian, [tf.TensorSpec([None], X.dtype)])):
        with pytest.raises(tf.errors.InvalidArgumentError, match="upstream gradient is zero"):
            call(X)


def test_nests_give_blocks_or_one_matrix():
    def f(p, scale):
        return {"u": p["a"] * p["b"] * scale, "v": tf.reduce_sum(p["a"], 0)}, p["b"] + 1

    p = {"a": tf.reshape(X, [2, 3]), "b": X[0]}
    blocks, aux = sparse_jacobian(f, has_aux=True)(p, 2.0)
    expected = tf.func.jacfwd(f, has_aux=True)(p, 2.0)
    close((dense(blocks), aux), expected)
    rows = [[np.reshape(expected[0][y][x], (n, -1)) for x in "ab"] for y, n in (("u", 6), ("v", 3))]
    close(dense(sparse_jacobian(f, has_aux=True, flat=True)(p, 2.0)[0]), np.block(rows))

    def g(a, b):
        return tf.reduce_sum(a * a * b), b

    hessian, aux = sparse_hessian(g, (0, 1), True)(X, X[0])
    close((dense(hessian), aux), tf.func.hessian(g, (0, 1), True)(X, X[0]))


def test_variables_are_differentiated_in_and_assigned_once():
    v, calls = tf.Variable(X), tf.Variable(0)

    def f(v):
        calls.assign_add(1)
        return chain(v)

    close(dense(sparse_jacobian(f)(v)), CHAIN)
    assert calls == 1


def test_complex_functions_must_be_holomorphic():
    z = tf.complex(X, X[::-1])
    close(dense(sparse_jacobian(chain)(z)), tf.func.jacfwd(chain)(z))
    with pytest.raises(ValueError, match="not holomorphic"):
        sparse_jacobian(tf.math.conj)(z)


def test_it_composes_with_other_transforms():
    def size(transform, values):
        return lambda x: tf.reduce_sum(values(transform(chain)(x)) ** 2)

    ours, theirs = size(sparse_jacobian, lambda j: j.values), size(tf.func.jacfwd, lambda j: j)
    expected = tf.function(tf.func.hessian(theirs))(X)
    close(dense(sparse_hessian(ours)(X)), expected)
    close(tf.func.laplacian(ours)(X), np.trace(expected))
    close(
        dense(tf.func.vmap(sparse_jacobian(chain))(tf.stack([X, 0 * X]))),
        np.stack([CHAIN, 0 * CHAIN]),
    )
    mapped = sparse_jacobian(tf.func.vmap(tf.func.grad(lambda x: x**3)))(X)
    close(mapped.values, 6 * X)


def test_it_waits_for_shapes_that_are_not_known():
    @tf.function(input_signature=[tf.TensorSpec([None], tf.float64)])
    def both(x):
        jacobian = sparse_jacobian(chain)(x)
        return jacobian, tf.func.grad(lambda y: tf.reduce_sum(sparse_jacobian(chain)(y).values))(x)

    for n in (N, 4):
        jacobian, slope = both(X[:n])
        close(dense(jacobian), tf.func.jacfwd(chain)(X[:n]))
        close(slope, tf.func.grad(lambda y: tf.reduce_sum(tf.func.jacfwd(chain)(y)))(X[:n]))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csc_matrix, tf.sparse.from_dense])
def test_a_given_pattern_is_used(form):
    jacobian = sparse_jacobian(chain, pattern=form(band(0, 1, 3)))(X)
    assert len(jacobian.values) == band(0, 1, 3).sum()
    close(tf.sparse.to_scipy(jacobian).toarray(), CHAIN)


@pytest.mark.parametrize("mode, place", [("forward", "row 3"), ("reverse", "column 4")])
def test_a_missing_entry_is_caught_even_where_it_is_small(mode, place):
    pattern = band(0, 1)
    pattern[3, 4] = False
    scale = 10.0 ** np.array([20, 0, 0, -9, -9, 0])
    jacobian = sparse_jacobian(lambda x: chain(x) * scale, pattern=pattern, mode=mode)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"lacks an entry .* {place},"):
        tf.function(jacobian)(X)


def test_reverse_mode_catches_a_missing_entry_that_a_larger_row_hides():
    pattern = band(0, 1)
    pattern[3, 4] = False
    scale = 10.0 ** np.array([0, 0, 0, -9, 9, 0])
    jacobian = sparse_jacobian(lambda x: chain(x) * scale, pattern=pattern, mode="reverse")
    with pytest.raises(tf.errors.InvalidArgumentError, match="lacks an entry .* row 3,"):
        jacobian(X)


def test_rounding_is_no_missing_entry_and_one_triangle_serves_a_hessian():
    x = tf.linspace(0.0, 1.0, 5000)
    jacobian = sparse_jacobian(
        lambda x: (x * 1e4 + tf.sin(x)) - x * 1e4, pattern=scipy.sparse.eye(5000)
    )
    np.testing.assert_allclose(jacobian(x).values, np.cos(x), atol=1e-2)
    expected = tf.func.hessian(energy)(X).numpy()
    close(dense(sparse_hessian(energy, pattern=np.tril(expected))(X)), expected)


def test_bad_input_is_named(monkeypatch):
    with pytest.raises(ValueError, match=r"shape \[2, 2\], but needs \[6, 6\]"):
        sparse_jacobian(chain, pattern=np.eye(2))(X)
    with pytest.raises(TypeError, match="a pattern must be"):
        sparse_jacobian(chain, pattern="banded")
    with pytest.raises(ValueError, match="mode must be"):
        sparse_jacobian(chain, mode="fwd")
    with pytest.raises(ValueError, match="real scalar"):
        sparse_hessian(chain)(X)
    with pytest.raises(ValueError, match="shapes follow from"):
        tf.function(sparse_jacobian(lambda x: x[x > 1]))(X)
    with pytest.raises(tf.errors.ResourceExhaustedError, match="may be dense"):
        sparse_jacobian(tf.nn.softmax)(tf.zeros([100_000]))


def test_a_plot_shows_each_entry_in_its_colour():
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    pattern = sparse_jacobian(chain).pattern(X)
    image = pattern.plot(ax).images[0].get_array()
    np.testing.assert_array_equal(image.filled(-1), np.where(band(0, 1), pattern.column_colors, -1))
