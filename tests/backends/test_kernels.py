"""Emitted kernels: every dtype, accuracy, checks, other processors, and how few are needed."""

import itertools
import math

import llvmlite.binding as llvm
import numpy as np
import pytest
import scipy.special

import tapeflow as tf
from tapeflow._src.backends.cpu import jit, operations, target
from tapeflow._src.backends.cpu.program import compile_program
from tapeflow._src.ir import dtypes
from tapeflow._src.ir.arrays import from_numpy, to_numpy
from tapeflow._src.ir.graph import Options
from tapeflow._src.ir.interpreter import build, interpret
from tapeflow._src.primitives import arithmetic, reductions
from tapeflow._src.primitives.elementwise import Elementwise, cast
from tapeflow._src.runtime.backend import forget_programs

NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
DTYPES = [dtypes.as_dtype(name) for name in NAMES.split()]


def awkward(dtype):
    """The values at which an operation is most likely to be wrong."""
    if dtype.is_floating:
        values = [0.0, -0.0, 1, -1, 0.5, -2.5, 3.5, 7, 300, -4e4, 1e-3, np.inf, -np.inf, np.nan]
    elif dtype.is_bool:
        values = [False, True]
    else:
        values = [
            0,
            1,
            2,
            7,
            33,
            100,
            dtype.max,
            dtype.min,
            *([] if dtype.is_unsigned else [-1, -7]),
        ]
    return np.array(values, object).astype(dtype.numpy)


def check_exactly(function, *arrays):
    tensors = list(map(from_numpy, arrays))
    graph = build(function, [x.type for x in tensors])
    results = compile_program(graph)(*tensors)
    for y, got, want in zip(graph.outputs, results, interpret(graph, arrays), strict=True):
        wide = np.float64 if y.dtype.is_floating else want.dtype
        np.testing.assert_array_equal(
            to_numpy(got).astype(wide), want.astype(wide), str(y.node and y.node.primitive)
        )


@pytest.mark.parametrize("dtype", DTYPES, ids=repr)
def test_arithmetic_matches_numpy_on_awkward_values(dtype):
    found = [p for p in vars(arithmetic).values() if isinstance(p, Elementwise)]
    usable = [p for p in found if dtype.kind in p.kinds and operations.cost(p, dtype) is not None]
    unary = ["neg", "abs", "relu", "invert", "floor", "ceil", "trunc", "round_even"]
    binary = [p for p in usable if p.name not in [*unary, "cast", "select", "bitcast"]]

    def everything(x, y, divisor):
        pairs = [(p, divisor if p in operations.INTEGER_DIVISIONS else y) for p in binary]
        return [p(x) for p in usable if p.name in unary] + [p(x, other) for p, other in pairs]

    x, y = (grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
    check_exactly(everything, x, y, np.where(y == 0, np.ones_like(y), y))


@pytest.mark.parametrize("dtype", DTYPES, ids=repr)
def test_casts_and_extrema_match_numpy(dtype):
    def everything(x):
        extrema = [reductions.reduce_max(x, [0]), reductions.reduce_min(x, [0])]
        return [cast(x, other) for other in DTYPES] + extrema

    check_exactly(everything, np.tile(awkward(dtype), 5))


def spread(dtype, low, high):
    """Evenly over a range, and over every magnitude within it."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    tiny = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1e-3, 20_000))
    values = np.concatenate(
        [rng.uniform(-1, 1, 20_000) * s for s in (1, 4, 20, 750)] + [tiny, -tiny]
    )
    return values[(values > low) & (values < high)].astype(dtype)


# The bounds, in units in the last place, that docs/performance.md states.
FUNCTIONS = {
    "exp": (np.exp, -np.inf, 1.5),
    "expm1": (np.expm1, -np.inf, 2.5),
    "log": (np.log, 0, 1.5),
    "log1p": (np.log1p, -1, 2),
    "tanh": (np.tanh, -np.inf, 3),
    "sigmoid": (scipy.special.expit, -np.inf, 3),
    "sin": (np.sin, -np.inf, 2),
    "cos": (np.cos, -np.inf, 2),
    "tan": (np.tan, -np.inf, 4),
    "atan": (np.arctan, -np.inf, 2),
    "asin": (np.arcsin, -1, 3),
    "acos": (np.arccos, -1, 3),
    "asinh": (np.arcsinh, -np.inf, 3),
    "acosh": (np.arccosh, 1, 3),
    "atanh": (np.arctanh, -1, 3),
    "sinh": (np.sinh, -np.inf, 3),
    "cosh": (np.cosh, -np.inf, 3),
    "erf": (lambda x: scipy.special.erf(x.astype(np.float64)), -np.inf, 3),
    "erfc": (np.vectorize(math.erfc), -np.inf, 5),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 0, 1.5),
}


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="needs a float wider than float64")
@pytest.mark.parametrize(("name", "dtype"), list(itertools.product(FUNCTIONS, ["f4", "f8"])))
def test_vector_math_is_accurate(name, dtype):
    exact, low, bound = FUNCTIONS[name]
    x = spread(dtype, low, np.inf)
    with np.errstate(all="ignore"):
        got, want = getattr(tf.math, name)(x).numpy(), exact(x.astype(np.longdouble))
        rounded = want.astype(dtype)
        finite = np.isfinite(rounded)
        assert np.max(abs(got - want)[finite] / np.spacing(abs(rounded[finite]))) <= bound
        np.testing.assert_array_equal(got[~finite], rounded[~finite])
        special = np.array([np.nan, np.inf, -np.inf, 0.0, -1.0, -2.0], dtype)
        np.testing.assert_allclose(getattr(tf.math, name)(special), exact(special), rtol=1e-6)


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="needs a float wider than float64")
@pytest.mark.parametrize("dtype", [dtypes.float32, dtypes.float64], ids=repr)
def test_atan2_is_accurate_in_every_quadrant(dtype):
    y = spread(dtype.numpy, -np.inf, np.inf)
    x = np.concatenate([np.roll(y, 1), y[::-1]])
    got, want = tf.atan2(np.tile(y, 2), x).numpy(), np.arctan2(np.tile(y, 2), x.astype("g"))
    assert np.max(abs(got - want) / np.spacing(abs(want.astype(x.dtype)))) <= 2
    y, x = (grid.ravel() for grid in np.meshgrid(awkward(dtype), awkward(dtype)))
    got, want = tf.atan2(y, x).numpy(), np.arctan2(y, x)
    np.testing.assert_allclose(got, want, rtol=1e-6)
    np.testing.assert_array_equal(np.signbit(got[want == 0]), np.signbit(want[want == 0]))


@pytest.mark.parametrize(("shape", "axis"), [([1 << 23], 0), ([1 << 20, 3], 0), ([1 << 16, 70], 0)])
def test_long_float32_sums_keep_their_digits(shape, axis):
    total = tf.reduce_sum(tf.fill(shape, 0.1), axis).numpy()
    np.testing.assert_allclose(total, shape[axis] * float(np.float32(0.1)), rtol=2e-5)


@pytest.mark.parametrize(("dtype", "count"), [("float32", 1 << 21), ("bfloat16", 1 << 12)])
def test_many_terms_scattered_to_one_place_keep_their_digits(dtype, count):
    terms = tf.fill([count], tf.constant(1.1, dtype))
    total = tf.scatter_nd(tf.zeros([count, 1], tf.int32), terms, [2])
    assert float(total[0]) == count * float(terms[0])


def test_results_do_not_depend_on_the_thread_count():
    rng = np.random.default_rng(0)
    x, w = (tf.constant(rng.normal(size=s), tf.float32) for s in ([3000, 200], [200, 150]))

    def run(threads):
        def f():
            y = tf.tanh(x @ w)
            return tf.reduce_sum(y), tf.reduce_sum(y, 0), tf.matmul(x, y, transpose_a=True)

        tf.config.threading.set_intra_op_parallelism_threads(threads)
        try:
            return [y.numpy().tobytes() for y in tf.function(f)()]
        finally:
            tf.config.threading.set_intra_op_parallelism_threads(0)

    assert run(1) == run(2) == run(5)


@pytest.mark.parametrize("size", [3, 200_000])
def test_a_failed_check_raises_and_changes_no_variable(size):
    count = tf.Variable(0)

    @tf.function
    def f(indices, divisors):
        count.assign_add(1)
        return tf.gather(tf.range(5), indices) // divisors

    ones, bad = np.ones(size, np.int32), np.ones(size, np.int32)
    for value, arguments, message in [
        (5, (bad, ones), r"not in \[0, 5\)"),
        (-1, (bad, ones), "not in"),
        (0, (ones, bad), "by zero"),
    ]:
        bad[-2] = value
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            f(*arguments)
    assert count.numpy() == 0
    assert f(ones, ones).numpy().tolist() == [1] * size


def test_an_allocation_that_cannot_succeed_raises():
    for shape in ([1 << 20, 1 << 20], [1 << 40, 1 << 40]):
        with pytest.raises(tf.errors.ResourceExhaustedError):
            tf.ones(shape)
    assert tf.ones([2]).numpy().tolist() == [1, 1]


VECTOR = np.arange(2000, dtype=np.float32)


@pytest.fixture(params=[(16, 16), (32, 16), (64, 32)], ids=lambda shape: f"{shape[0]} bytes")
def nothing_compiled(request, monkeypatch):
    """Compiles for each vector width in turn, as if no test had run before."""
    monkeypatch.setattr(jit, "_loaded", {})
    forget_programs()
    with target.overridden(target.like_host(*request.param)):
        yield
    forget_programs()


@pytest.mark.parametrize(
    "compute",
    [
        lambda x, i: x * (i + 0.5),
        lambda x, i: x[i],
        lambda x, i: x[: i + 1] * x[: i + 1],
        lambda x, i: x[i:].mean() if isinstance(x, np.ndarray) else tf.reduce_mean(x[i:]),
    ],
    ids=["scalars", "indices", "lengths", "lengths of a mean"],
)
def test_many_different_eager_calls_need_a_handful_of_kernels(compute, nothing_compiled):
    x, before = tf.constant(VECTOR), jit.statistics.kernels
    # Every length up to a round of the widest vectors, and then every remainder by such a round.
    for i in [*range(70), *range(70, 1000, 13)]:
        np.testing.assert_allclose(compute(x, i), compute(VECTOR, i), rtol=1e-6)
    assert 0 < jit.statistics.kernels - before <= 8


OTHERS = {
    "zmm": ("x86_64-unknown-linux-gnu", "skylake-avx512", 64, 32),
    "ymm": ("x86_64-unknown-linux-gnu", "haswell", 32, 16),
    ".4s": ("aarch64-unknown-linux-gnu", "neoverse-n1", 16, 32),
}


@pytest.mark.parametrize("register", OTHERS)
def test_kernels_assemble_to_the_vectors_of_other_processors(register, monkeypatch):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple, cpu, width, registers = OTHERS[register]
    texts, compile_for_host = [], jit.object_code
    monkeypatch.setenv("TAPEFLOW_CACHE_DIR", "")
    monkeypatch.setattr(
        jit, "object_code", lambda t, to: texts.append(t) or compile_for_host(t, to)
    )
    types = [tf.TensorSpec([70, 70]).type]
    graph = build(lambda x: [tf.nn.softmax(tf.tanh(x @ x))], types, Options(specialize=True))
    # The odd cache size makes this a target that nothing was compiled for yet.
    with target.overridden(target.like_host(width, registers, shared_cache=12345678)):
        compile_program(graph)
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu)
    module = llvm.parse_assembly(texts[0])
    module.verify()
    fused = [
        line
        for line in machine.emit_assembly(module).splitlines()
        if "fmla" in line or "vfmadd" in line
    ]
    assert len(fused) > 12 and all(register in line for line in fused)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize(
    ("shape", "axis"), [([90, 600], 0), ([90, 600], 1), ([5, 7, 257], 1), ([2, 0], 0)]
)
def test_running_totals_match_numpy(dtype, shape, axis):
    x = np.random.default_rng(0).choice([-1, 1, 1, 1], shape).astype(dtype)
    np.testing.assert_array_equal(tf.cumsum(x, axis), np.cumsum(x, axis, dtype))
    np.testing.assert_array_equal(tf.math.cumprod(x, axis), np.cumprod(x, axis, dtype))


@pytest.mark.parametrize("name", ["int8", "uint16", "int32", "uint64"])
def test_integer_products_wrap_as_in_numpy(name):
    rng, info = np.random.default_rng(0), np.iinfo(name)
    a, b = (rng.integers(info.min, info.max, (n, 900), name) for n in (13, 37))
    product = tf.function(lambda a, b: tf.matmul(a, b, transpose_b=True))(a, b)
    np.testing.assert_array_equal(product, a @ b.T)


@pytest.mark.parametrize("name", ["int8", "uint64"])
def test_integer_powers_wrap_as_in_numpy(name):
    values = awkward(dtypes.as_dtype(name))
    x, y = values[:, None], values[values >= 0]
    np.testing.assert_array_equal(tf.pow(x, y), x**y)
    with pytest.raises(tf.errors.InvalidArgumentError, match="negative powers"):
        tf.pow([2, 3], [1, -1]).numpy()
