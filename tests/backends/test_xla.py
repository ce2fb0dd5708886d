"""StableHLO lowering, and what XLA makes of it, against NumPy references."""

import dataclasses
import math
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import op_table
from support.comparisons import assert_close
from support.random_programs import RandomProgram
from support.stablehlo import on_xla, verify

import tapeflow as tf
from tapeflow._src.ir.graph import Options
from tapeflow._src.ir.interpreter import build, interpret
from tapeflow._src.primitives import arithmetic, indexing, layout, transcendental
from tapeflow._src.primitives.contraction import contract
from tapeflow._src.primitives.elementwise import cast
from tapeflow._src.primitives.reductions import reduce_max, reduce_sum
from tapeflow._src.primitives.sorting import argsort
from tapeflow._src.primitives.windows import Window, windows
from tapeflow._src.runtime.backend import compile_with, compiler_ir

pytest.importorskip("jaxlib", reason="needs the xla extra")


def draw(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape)


def check(function, *arrays):
    """Compares XLA with each node's reference, and returns the verified text."""
    tensors = [tf.constant(x) for x in arrays]
    graph = build(lambda *xs: tf.nest.flatten(function(*xs)), [x.type for x in tensors], Options())
    compiled = tf.function(function, autograph=False, backend="xla")
    assert_close(
        tf.nest.flatten(compiled(*tensors)), interpret(graph, list(map(np.asarray, arrays)))
    )
    text = compiled.experimental_get_compiler_ir(*tensors)(stage="stablehlo")
    verify(text)
    return text


def with_gradients(function):
    def both(*xs):
        moving = [x for x in xs if x.dtype in (tf.float64, tf.complex128)]
        with tf.GradientTape() as tape:
            tape.watch(moving)
            ys = tf.nest.flatten(function(*xs))
        targets = [y for y in ys if y.dtype in (tf.float64, tf.complex128)]
        gradients = tape.gradient(targets, moving, targets, "zero") if targets and moving else []
        return [*ys, *map(tf.convert_to_tensor, gradients)]

    return both


@pytest.mark.parametrize("entry", op_table.load(), ids=lambda entry: entry.name)
def test_op_table(entry):
    """All the samples of an op and their gradients make one module: XLA is slow to compile."""
    samples = [sample.arrays(f"{entry.name}-{i}") for i, sample in enumerate(entry.samples)]
    tensors = [[tf.constant(x) for x in arrays] for arrays, _ in samples]

    def run(inputs):
        results = []
        for (_, call), xs in zip(samples, inputs, strict=True):

            def op(*xs, call=call):
                return tf.nest.flatten(call(entry.function(tf), xs))

            results += (with_gradients(op) if entry.derivatives else op)(*xs)
        return results

    compiled = tf.function(run, autograph=False, backend="xla")
    assert_close(compiled(tensors), tf.function(run, autograph=False, backend="cpu")(tensors))
    if entry.fixed_shapes:
        verify(compiled.experimental_get_compiler_ir(tensors)(stage="stablehlo"))


@pytest.mark.parametrize("seed", range(int(os.environ.get("TAPEFLOW_RANDOM_PROGRAMS", 120)) // 3))
def test_random_programs(seed):
    program = RandomProgram(seed)
    graph = dataclasses.replace(program.graph, options=Options(optimize=seed % 4 > 0))
    program.check(compile_with("xla", graph))
    verify(compiler_ir(graph, "stablehlo"))


EDGES = [0.0, -0.0, 0.5, -1.5, 2.5, 300.0, -300.0, 3e9, -1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_floats_at_their_edges(dtype):
    def run(x):
        row = layout.reshape(x, (1, len(EDGES)))
        column = layout.reshape(x, (len(EDGES), 1))
        pairs = arithmetic.mul_no_nan, arithmetic.maximum, arithmetic.minimum, arithmetic.less
        singles = arithmetic.trunc, arithmetic.round_even, arithmetic.relu, transcendental.sigmoid
        targets = tf.bool, tf.int8, tf.uint8, tf.int32, tf.uint64, tf.int64
        return (
            [f(row, column) for f in pairs],
            [f(x) for f in singles],
            [cast(x, target) for target in targets],
            [argsort(x), argsort(x, True), reduce_max(x, [0])],
            [x + tf.constant(value, x.dtype) for value in (np.inf, np.nan, 1e-3)],
        )

    with np.errstate(over="ignore"):
        assert "On the host" not in check(run, np.array(EDGES, dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64"])
def test_integers_at_their_edges(dtype):
    limits = np.iinfo(dtype)

    def run(x, count):
        shifts = arithmetic.shift_left(x, count), arithmetic.shift_right(x, count)
        return shifts, transcendental.power(x, count), arithmetic.absolute(x), -x, x // (count + 1)

    check(run, np.array([[limits.min], [limits.max], [0], [3]], dtype), np.array([0, 5, 64], dtype))


def test_slices_and_scatters_with_repeated_indices():
    def run(table, indices, updates):
        part = layout.slice(table, (2, 1, 2, 2), (1, 2, 4, 0), (-1, 7, -3, 1))
        written = [indexing.scatter(table, indices, updates, how, 2, 1) for how in ("set", "max")]
        return part, written, indexing.gather(table, indices, 2, 1)

    indices = np.array([[4, 0, 4, 4], [1, 1, 2, 1]], np.uint8)
    check(with_gradients(run), draw(2, 3, 5, 2), indices, draw(2, 3, 4, 2))


@pytest.mark.parametrize(
    ("kernel", "labels", "out"),
    [
        ((3, 2, 4, 5), "ijcf", "nhwf"),
        ((3, 2, 4, 2), "ijcm", "nhwcm"),
        ((2, 3, 2, 4), "nijc", "whn"),
    ],
    ids=["plain", "depthwise", "a filter for each example"],
)
def test_convolutions_and_their_gradients(kernel, labels, out):
    def run(x, w):
        patches = windows(x, Window(1, (3, 2), (2, 3), (1, 2)))
        return contract(patches, w, "nhwijc", labels, out)

    text = check(with_gradients(run), draw(2, 8, 10, 4), draw(*kernel))
    assert text.count("stablehlo.convolution") == 3
    assert "gather" not in text and "scatter" not in text


def test_windows_that_are_not_convolved():
    def run(x):
        patches = windows(x, Window(1, (3, 2), (2, 1), (1, 2)))
        return tf.sin(patches), reduce_max(patches, (3, 4)), reduce_sum(patches, (3, 4))

    assert "reduce_window" in check(with_gradients(run), draw(2, 8, 5, 3))


def test_narrow_floats_accumulate_in_float32():
    ones = tf.ones([4096], tf.bfloat16)
    total = tf.function(lambda x: (tf.reduce_sum(x), tf.tensordot(x, x, 1)), backend="xla")(ones)
    assert list(map(float, total)) == [4096, 4096]


def test_a_cast_to_a_narrower_float_rounds():
    found = on_xla(lambda x: tf.cast(tf.cast(x, tf.bfloat16), tf.float32) - 1, np.float32(1.001))
    assert found == 0


@pytest.fixture
def tensor_float_32():
    yield tf.config.experimental.enable_tensor_float_32_execution
    tf.config.experimental.enable_tensor_float_32_execution(False)


def precisions(function, *shapes, dtype=tf.float32):
    tensors = [tf.zeros(shape, dtype) for shape in shapes]
    text = tf.function(function).experimental_get_compiler_ir(*tensors)(stage="stablehlo")
    return set(re.findall(r"precision (\w+)>", text))


def test_products_use_tensor_float_32_only_where_it_is_allowed(tensor_float_32, monkeypatch):
    from tapeflow._src.backends.xla.pjrt import Engine

    def convolve(x, w):
        return tf.nn.conv2d(x, w, 1, "VALID")

    products = (tf.matmul, [4, 5], [5, 6]), (convolve, [1, 5, 5, 2], [2, 2, 2, 3])
    assert [precisions(*product) for product in products] == [{"HIGHEST"}] * 2
    modules, compile_module = [], Engine.compile
    monkeypatch.setattr(
        Engine, "compile", lambda *args: modules.append(args[1]) or compile_module(*args)
    )
    square = tf.function(lambda x: x @ x, backend="xla")
    square(tf.eye(4))
    tensor_float_32(True)
    square(tf.eye(4))
    assert ["HIGHEST" in module for module in modules] == [True, False]
    assert [precisions(*product) for product in products] == [{"DEFAULT"}] * 2
    assert precisions(tf.matmul, [4, 5], [5, 6], dtype=tf.float64) == {"HIGHEST"}
    assert precisions(tf.linalg.matvec, [4, 5], [5]) == {"HIGHEST"}


def test_clipping_keeps_its_algebra_its_guard_and_its_precision(tensor_float_32):
    def clipped(w, x):
        return tf.func.clipped_gradient(lambda w, x: tf.reduce_sum(tf.tanh(x @ w)), w, x, 1.0)

    shapes = [64, 96], [32, 3, 64]
    text = tf.function(clipped).experimental_get_compiler_ir(*map(tf.zeros, shapes))("stablehlo")
    sizes = [math.prod(map(int, dims.split("x"))) for dims in re.findall(r"<([\dx]+)xf", text)]
    assert max(sizes) < 32 * 64 * 96 / 4  # No example's gradient is stored.
    assert "stablehlo.case" in text and "On the host" not in text
    tensor_float_32(True)
    assert precisions(clipped, *shapes) == {"HIGHEST"}


def test_random_bits_are_those_of_the_cpu():
    def run(seed):
        integers = tf.random.stateless_uniform([99], seed, 0, 2**62, tf.int64)
        return integers, tf.random.stateless_uniform([99], seed)

    seed = tf.constant([3, 4])
    for got, want in zip(tf.function(run, backend="xla")(seed), run(seed), strict=True):
        assert_array_equal(got, want)


def test_loops_and_branches_stay_in_the_module():
    def run(xs, w):
        def step(h, x):
            return tf.cond(x[0] > 0, lambda: tf.tanh(h * w + x), lambda: h - x * w)

        doubled = tf.while_loop(lambda n: n < 100, lambda n: [n * 2], [tf.argmax(w) + 1])
        return tf.scan(step, xs, w), doubled

    text = check(with_gradients(run), draw(6, 3), draw(3))
    assert text.count("stablehlo.while") >= 3 and "stablehlo.case" in text
    assert "On the host" not in text


def test_xla_can_count_the_steps_of_a_scan_that_has_checks():
    scan = tf.function(lambda xs: tf.scan(lambda total, x: total + 100 // x, xs, 0))
    assert "known_trip_count" in scan.experimental_get_compiler_ir(tf.range(1, 9))("optimized_hlo")


def test_a_program_is_split_around_the_host():
    def run(a):
        square = a * a + 2
        return tf.exp(tf.math.zeta(square, square)), tf.math.zeta(2 * square, square)

    text = check(run, draw(9, 9))
    assert text.count("func.func") == 2 and text.count("// On the host: zeta") == 1


def test_effects_keep_their_order(capsys):
    @tf.function(backend="xla")
    def run(x):
        tf.print("first", x * 2, output_stream=sys.stdout)
        tf.Assert(x > 0, ["not positive:", x])
        tf.print("second", output_stream=sys.stdout)
        return tf.numpy_function(lambda v: v + 1, [x * 3], x.dtype)

    assert int(run(tf.constant(2))) == 7
    with pytest.raises(tf.errors.InvalidArgumentError, match="not positive.*-1"):
        run(tf.constant(-1))
    assert capsys.readouterr().out == "first 4\nsecond\nfirst -2\n"


def test_sizes_that_depend_on_data():
    run = tf.function(lambda x: tf.reduce_sum(tf.where(x > 0)) + 1, backend="xla")
    assert [int(run(tf.constant(x))) for x in ([1, -1, 1], [-1, -1, -1])] == [3, 1]


def endless_unless_checked(i):
    table = tf.constant([1, 1, 0])
    return tf.while_loop(lambda j: tf.gather(table, j) > 0, lambda j: [j - 1], [i])[0]


@pytest.mark.parametrize(
    ("function", "good", "bad"),
    [
        (lambda i: tf.gather(tf.range(3), i), 2, 3),
        (lambda i: 7 // i, 2, 0),
        (lambda i: tf.pow(2, i), 2, -1),
        (lambda i: tf.cond(i > 1, lambda: i, lambda: 7 % i), 2, 0),
        (endless_unless_checked, 2, 1),
    ],
)
def test_failed_checks_raise_what_the_cpu_raises(function, good, bad):
    messages, results = [], []
    for backend in ("cpu", "xla"):
        compiled = tf.function(function, autograph=False, backend=backend)
        with pytest.raises(tf.errors.InvalidArgumentError) as caught:
            compiled(tf.constant(bad))
        messages.append(str(caught.value))
        results.append(int(compiled(tf.constant(good))))
    assert messages[0] == messages[1] and results[0] == results[1]


def test_names_stay_text():
    name = 'a") %0 \\ \n é'
    assert name not in check(lambda x: tf.sin(x, name=name), draw(2))


def test_later_stages():
    ir = tf.function(tf.tanh).experimental_get_compiler_ir(tf.ones(3))
    assert all("HloModule" in ir(stage) for stage in ("hlo", "optimized_hlo"))
    with pytest.raises(ValueError, match="stablehlo"):
        ir("assembly")


def run_python(code):
    job = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert job.returncode == 0, job.stderr


def test_the_environment_chooses_the_back_end_and_jax_stays_out():
    run_python("""
import os, sys
os.environ["TAPEFLOW_BACKEND"] = "xla"
sought = set()
sys.addaudithook(lambda event, args: event == "import" and sought.add(args[0]))
import tapeflow as tf
assert "jaxlib" not in sys.modules
y = tf.constant(2.0) * 3
assert float(y) == 6 and y.device.endswith(":CPU:0")
assert "jaxlib" in sys.modules and "jax" not in sought
""")


def test_without_the_extra():
    run_python("""
import sys
sys.modules["jaxlib"] = None
import pytest, tapeflow as tf
f = tf.function(tf.sin, backend="xla")
assert "stablehlo.sine" in f.experimental_get_compiler_ir(tf.ones(2))(stage="stablehlo")
assert [d.device_type for d in tf.config.list_physical_devices()] == ["CPU"]
with pytest.raises(ImportError, match=r"tapeflow\\[xla\\]"):
    f(tf.ones(2))
with pytest.raises(tf.errors.NotFoundError, match=r"tapeflow\\[xla\\]"), tf.device("XLA_CPU:0"):
    pass
""")


def test_core_behaviour_with_xla_as_the_default():
    cases = os.path.join(os.path.dirname(__file__), "../integration/cases/test_core_behaviour.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases]
    environment = os.environ | {"TAPEFLOW_BACKEND": "xla"}
    job = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert job.returncode == 0, job.stdout
