"""Exported functions on ONNX Runtime, against the same functions run by tapeflow or NumPy."""

import importlib.util
import inspect
import os

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import tapeflow as tf

pytest.importorskip("onnxruntime", reason="needs the onnx extra, and ONNX Runtime")
import onnx  # noqa: E402
import onnxruntime  # noqa: E402
from support.onnx_files import exported, load, operators  # noqa: E402
from support.random_programs import RandomProgram  # noqa: E402

from tapeflow._src.backends.onnx import cases, files  # noqa: E402
from tapeflow._src.ir.interpreter import interpret, replay  # noqa: E402

Spec = tf.TensorSpec


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def draw(*shape, dtype="float32"):
    return np.random.default_rng([1, *shape]).normal(size=shape).astype(dtype)


def agree(run, function, *arrays):
    """Compares with the NumPy reference of each primitive, at the arrays' own sizes."""
    concrete = tf.function(function).get_concrete_function(
        *(Spec(x.shape, x.dtype) for x in arrays)
    )
    expected = interpret(concrete.graph, [*arrays, *(x.numpy() for x in concrete.captured_inputs)])
    for x, y in zip(run(*arrays), expected, strict=True):
        assert_allclose(x, y, rtol=1e-4, atol=1e-5, strict=True)


def gradient(function):
    def slope(x, *rest):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x, *rest)
        return y, tape.gradient(y, x)

    return slope


def test_a_network_is_one_graph_of_onnx_s_own_operators(path):
    tf.random.set_seed(0)
    layers = tf.layers
    model = layers.Sequential(
        [
            layers.Conv2D(4, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(3, 2, padding=1),
            layers.Conv2D(4, 1, 2),
            lambda x: tf.nn.avg_pool2d(x, 2, 1, "VALID"),
            lambda x: tf.reduce_mean(x, [1, 2]),
            layers.Dense(3),
        ]
    )
    run = exported(model, path, Spec([None, 8, 8, 2]))
    found = operators(path)
    assert [found.count(x) for x in ("Conv", "MaxPool", "AveragePool", "MatMul")] == [2, 1, 1, 1]
    assert not {"If", "Pad", "Slice"} & set(found)
    for batch in (0, 1, 3):
        agree(run, model, draw(batch, 8, 8, 2))


def test_saliency_for_images_of_any_size(path):
    kernel = tf.Variable(draw(3, 3, 2, 3))
    saliency = gradient(lambda x: tf.tanh(tf.nn.conv2d(x, kernel, 2, "SAME")))
    run = exported(saliency, path, Spec([1, None, None, 2]))
    assert b"ConvTranspose" in path.read_bytes()
    for shape in [(1, 1), (5, 6), (2, 1)]:
        agree(run, saliency, draw(1, *shape, 2))


def test_strides_do_not_multiply_the_graphs(path, monkeypatch):
    monkeypatch.setattr(cases, "_MOST_GRAPHS", 4)  # Reaching it warns, and leaves sizes out.
    kernel = tf.constant(draw(3, 1, 1))

    def shrink(x):
        for _ in range(4):
            x = tf.nn.conv1d(x, kernel, 2, "SAME")
        return x

    run = exported(shrink, path, Spec([1, None, 1]))
    for length in (0, 1, 2, 3, 8, 9, 16, 17, 100):
        agree(run, shrink, draw(1, length, 1))


def test_a_window_that_does_not_fit_gives_nothing(path):
    def slide(x):
        return tf.nn.max_pool1d(x, 2, 2, "VALID") + tf.nn.conv1d(x, tf.ones([2, 1, 1]), 2, "VALID")

    run = exported(gradient(slide), path, Spec([1, None, 1]))
    for length in (0, 1, 5):
        agree(run, gradient(slide), draw(1, length, 1))


def test_long_sums_keep_their_digits(path):
    run = exported(lambda x: [tf.reduce_sum(x, 0), tf.cumsum(x)[-1]], path, Spec([None, 2]))
    x = np.full((200_000, 2), 0.1, np.float32)
    for total in run(x):
        assert_allclose(total, x.sum(0, np.float64).astype(np.float32), 1e-6, strict=True)


def test_sizes_that_broadcast_or_must_agree(path):
    run = exported(gradient(lambda x, y: x * y), path, Spec([None]), Spec([None]))
    for n, m in [(3, 3), (1, 4), (4, 1), (1, 1), (0, 0), (0, 1), (1, 0), (1000, 1000)]:
        x, y = draw(n), draw(m) + 1
        product, slope = run(x, y)
        assert_allclose(product, x * y, strict=True)
        assert_allclose(slope, y.sum(keepdims=True) if n == 1 else y + 0 * x, 1e-6, strict=True)


def test_an_einsum_of_three_has_one_order_for_all_sizes(path):
    def attend(x):
        return tf.einsum("bnd,bmd,bme->bne", x, x + 1, tf.sin(x))

    run = exported(attend, path, Spec([None, None, 16]))
    for batch, length in (1, 5), (2, 16), (8, 50), (3, 300):
        agree(run, attend, np.abs(draw(batch, length, 16)) / 4)


def test_sizes_that_the_function_refuses_fail(path):
    run = exported(lambda x: tf.ensure_shape(x[2:], [3]), path, Spec([None]))
    assert_array_equal(run(draw(5))[0], draw(5)[2:])
    with pytest.raises(Exception, match="sizes of the inputs"):
        run(draw(6))


def test_a_threshold_in_the_sizes_is_not_built_in(path):
    run = exported(lambda x: (x[:300], x[-2:], tf.shape(x) // 3), path, Spec([None]))
    for n in (0, 1, 2, 3, 299, 300, 301, 5000):
        x = draw(n)
        for found, expected in zip(run(x), (x[:300], x[-2:], [n // 3]), strict=True):
            assert_array_equal(found, expected)


def test_a_search_that_is_cut_short_warns_and_the_file_fails(path, monkeypatch):
    monkeypatch.setattr(cases, "_MOST_TRACES", 1)
    with pytest.warns(UserWarning, match=r"fails for some, such as inputs of shapes \[1\]") as seen:
        run = exported(lambda x: x + x, path, Spec([None]))
    assert seen[0].filename.endswith("onnx_files.py")
    with pytest.raises(Exception, match="sizes of the inputs"):
        run(draw(1))


def test_loops_branches_and_their_gradients(path):
    @tf.function
    def shrink(x):
        while tf.reduce_sum(x * x) > 1:
            x = tf.sin(x) * 0.7 if tf.reduce_sum(x) > 0 else x * 0.5
        return x

    run = exported(gradient(shrink), path, Spec([None, 2]))
    for x in (draw(3, 2) * 4, draw(3, 2) * -4, draw(3, 2) / 100, draw(0, 2)):
        agree(run, tf.function(gradient(shrink)), x)


def test_a_loop_that_does_not_suit_some_sizes_serves_the_others(path):
    def decay(x, rate):
        return tf.while_loop(lambda x: tf.reduce_sum(x) > 1, lambda x: [x * rate], [x])

    with pytest.warns(UserWarning, match=r"a loop changes its shapes.* shapes \[1\], \[128\]"):
        run = exported(decay, path, Spec([None]), Spec([None]))
    ones = np.ones(4, np.float32)
    assert_array_equal(run(ones, ones / 2)[0], ones / 4)
    for length in (1, 3):
        with pytest.raises(Exception, match="sizes of the inputs"):
            run(ones[:length], ones / 2)


def test_a_root_and_its_derivative(path):
    square_root = gradient(lambda p: tf.func.root(lambda x: x * x - p, tf.ones([2])))
    run = exported(square_root, path, Spec([2]))
    assert_allclose(run(np.array([4, 9], np.float32)), [[2, 3], [1 / 4, 1 / 6]], 1e-5)
    with pytest.raises(Exception, match="did not converge"):
        run(np.array([4, -9], np.float32))


def test_a_scan_of_unknown_length(path):
    weights = tf.constant(draw(2, 2))
    recur = gradient(lambda x: tf.scan(lambda h, v: tf.tanh(h @ weights + v), x, tf.ones([1, 2])))
    run = exported(recur, path, Spec([None, 1, 2]))
    for steps in (1, 4):
        agree(run, recur, draw(steps, 1, 2))


def test_a_list_that_grows(path):
    @tf.function
    def powers(x, count):
        items = tf.TensorArray(tf.float32, 0, dynamic_size=True, clear_after_read=False).write(0, x)
        for i in tf.range(count):
            items = items.write(i + 1, items.read(i) * x)
        return items.read(count) + items.read(count // 2)

    run = exported(gradient(powers), path, Spec([2]), Spec([], tf.int32))
    for n in (0, 5):
        x, half = draw(2), n // 2
        total, slope = run(x, np.array(n, np.int32))
        assert_allclose(total, x ** (n + 1) + x ** (half + 1), 1e-5)
        assert_allclose(slope, (n + 1) * x**n + (half + 1) * x**half, 1e-5)


def test_a_jacobian_of_unknown_size(path):
    def jacobian(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(tf.cumsum(x))
        return tape.jacobian(y, x)

    run = exported(jacobian, path, Spec([None], tf.float64))
    for n in (0, 1, 4):
        x = draw(n, dtype="float64")
        assert_allclose(run(x)[0], np.cos(x.cumsum())[:, None] * np.tri(n), strict=True)


def test_failed_checks_fail_in_the_file(path):
    def pick(i, divisor):
        if i > 0:
            tf.debugging.assert_less(i, 2, message="too far")
        return tf.gather([5, 6, 7], i) // divisor

    run = exported(pick, path, Spec([], tf.int32), Spec([], tf.int32))
    assert run(np.array(1, np.int32), np.array(-4, np.int32)) == [-2]
    for i, divisor, message in [(2, 1, "too far"), (-1, 1, "out of"), (0, 0, "division by zero")]:
        with pytest.raises(Exception, match=message):
            run(np.array(i, np.int32), np.array(divisor, np.int32))


EDGES = [0, -0.0, 1e-20, -1e-7, 0.3, -0.6, 1, -1, 5, -20, 80, 1e30, np.inf, -np.inf, np.nan]
FUNCTIONS = {
    **{
        name: getattr(np, name)
        for name in ["log1p", "expm1", "sinh", "cosh", "asin", "acos", "atan"]
    },
    **{name: getattr(np, name) for name in ["asinh", "acosh", "atanh"]},
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "sigmoid": scipy.special.expit,
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-13)])
def test_floats_at_their_edges(path, dtype, tolerance):
    def compute(x):
        results = {name: getattr(tf.math, name)(x) for name in FUNCTIONS}
        pairs = {"atan2": tf.atan2(x[:, None], x), "maximum": tf.maximum(x[:, None], x)}
        others = {"max": tf.reduce_max(x), "order": tf.argsort(x), "int": tf.cast(x, tf.int8)}
        return list((results | pairs | others).values())

    x = np.array(EDGES, dtype)
    with np.errstate(all="ignore"):
        expected = [f(x.astype(np.float64)).astype(dtype) for f in FUNCTIONS.values()]
    expected += [np.atan2(x[:, None], x), np.maximum(x[:, None], x), np.nan]
    expected += [np.argsort(x, kind="stable"), np.nan_to_num(x).clip(-128, 127).astype(np.int8)]
    found = exported(compute, path, Spec(x.shape, dtype))(x)
    for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert_allclose(ours, theirs, tolerance, err_msg=f"result {i}")


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_integers_at_their_edges(path, dtype):
    def compute(x):
        pairs = tf.maximum, tf.minimum, tf.math.floordiv, tf.math.floormod, tf.less
        whole = tf.reduce_sum, tf.reduce_prod, tf.reduce_max, tf.reduce_min, tf.sort
        return [f(x[:, None], x) for f in pairs] + [f(x) for f in whole] + [x**3]

    info = np.iinfo(dtype)
    x = np.array([info.max, 3, info.min + 1, info.max // 2 + 2, info.max - 2, 1], dtype)
    x = np.append(x, np.array([-1, min(2**31 + 1, info.max), 7]).astype(dtype))
    expected = [
        f(x[:, None], x) for f in (np.maximum, np.minimum, np.floor_divide, np.mod, np.less)
    ]
    expected += [x.sum(dtype=dtype), x.prod(dtype=dtype), x.max(), x.min(), np.sort(x), x**3]
    for ours, theirs in zip(exported(compute, path, Spec([9], dtype))(x), expected, strict=True):
        assert_array_equal(ours, theirs, strict=True)


def test_determinants(path):
    run = exported(tf.linalg.det, path, Spec([None, 3, 3]))
    for x in (draw(2, 3, 3) + 4 * np.eye(3, dtype="float32"), draw(0, 3, 3)):
        assert_allclose(run(x)[0], np.linalg.det(x), 1e-5, strict=True)


def test_elimination_pivots_and_refuses_a_singular_matrix(path):
    def compute(a, b):
        return [tf.linalg.solve(a, b), *tf.linalg.slogdet(a), tf.linalg.det(a)]

    run = exported(compute, path, Spec([2, None, None], tf.float64), Spec([2, 5, 1], tf.float64))
    a, b = draw(2, 5, 5, dtype="float64") * (1 - np.eye(5)), draw(2, 5, 1, dtype="float64")
    expected = [np.linalg.solve(a, b), *np.linalg.slogdet(a), np.linalg.det(a)]
    for ours, theirs in zip(run(a, b), expected, strict=True):
        assert_allclose(ours, theirs, 1e-11, strict=True)
    with pytest.raises(Exception, match="not invertible"):
        run(np.ones_like(a), b)


def test_normalization_folds_into_a_convolution(path):
    kernel, mean, scale = (
        tf.constant(draw(1, 1, 2, 3)),
        tf.constant(draw(3)),
        tf.constant(draw(3) + 1),
    )

    def unit(x):
        y = tf.nn.batch_normalization(tf.nn.conv2d(x, kernel, 1, "SAME"), mean, 2.0, mean, scale, 0)
        return tf.nn.conv2d(y, draw(1, 1, 3, 2), 1, "SAME")

    tf.export.to_onnx(unit, path, [Spec([1, 4, 4, 2])])
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path.with_name("optimized.onnx"))
    onnxruntime.InferenceSession(path, options)
    assert set(operators(options.optimized_model_filepath)) == {"Conv", "Transpose"}


@pytest.mark.parametrize("seed", range(int(os.environ.get("TAPEFLOW_RANDOM_PROGRAMS", 120)) // 10))
def test_random_programs(path, seed):
    program = RandomProgram(seed)
    specs = [Spec(x.dims, x.dtype) for x in program.graph.inputs]
    function = tf.function(lambda *xs: replay(program.graph, xs), specs, autograph=False)
    run = exported(function, path, *specs)
    program.check(lambda *xs: list(map(tf.constant, run(*map(np.asarray, xs)))))


def test_bits_become_floats(path):
    x = np.array([*EDGES, 1e-42], np.float32)
    run = exported(lambda bits: tf.bitcast(bits, tf.float32), path, Spec([16], tf.int32))
    assert_array_equal(run(x.view(np.int32))[0], x)


@pytest.mark.parametrize("width", [16, 32, 64])
def test_floats_become_bits(path, width):
    floats, integers = np.dtype(f"float{width}"), np.dtype(f"int{width}")
    info = np.finfo(floats)
    powers = np.ldexp(floats.type(1), np.arange(info.minexp - info.nmant, info.maxexp))
    drawn = np.frombuffer(np.random.default_rng(0).bytes(4096), floats)
    x = np.concatenate([powers, np.nextafter(powers, 0), drawn[~np.isnan(drawn)], [info.max]])
    x = np.concatenate([x, -x, np.array([np.inf, -np.inf], floats)])
    run = exported(lambda x: tf.bitcast(x, integers), path, Spec([None], floats))
    assert_array_equal(run(x)[0], x.view(integers), strict=True)
    with pytest.raises(Exception, match="bits of a NaN"):
        run(np.array([np.nan], floats))


def test_a_method_brings_its_signature_and_names_stay_with_their_inputs(path):
    class Module(tf.Module):
        @tf.function(input_signature=[Spec([], name=name) for name in ("x", "x", "x_1")])
        def serve(self, a, b, c):
            return a + b + c

    tf.export.to_onnx(Module().serve, path)
    assert [x.name for x in onnx.load(path).graph.input] == ["x", "x_2", "x_1"]


def test_names_and_shapes(path):
    odd = 'a "b"\n{c} é'

    def function(t0, batch, third):
        return {"t1": t0 + batch["ids"], odd: third, "t0": t0, "none": None}

    run = exported(function, path, Spec([None]), {"ids": Spec([])}, Spec([2], name=odd))
    graph = onnx.load(path).graph
    assert [x.name for x in graph.input] == ["t0", "ids", odd]
    outputs = dict(zip((y.name for y in graph.output), run(draw(3), draw(), draw(2)), strict=True))
    assert outputs.keys() == {"t1", f"{odd}_1", "t0_1"}
    assert_array_equal(outputs["t1"], draw(3) + draw())
    assert_array_equal(outputs[f"{odd}_1"], draw(2))


COUNTER = tf.Variable(0.0, name="counter")
REFUSED = {
    "no operator for `cholesky`": lambda x: tf.linalg.cholesky(x[:2]),
    "calls back into Python": lambda x: tf.numpy_function(np.sin, [x], tf.float32),
    "changes the variable 'counter": lambda x: COUNTER.assign_add(x[0, 0]) + x,
    "random stream": lambda x: x + tf.random.normal([2]),
    "depends on the values": lambda x: tf.boolean_mask(x, x[:, 0] > 0),
    "needs the value of a size": lambda x: gradient(lambda v: tf.math.cumprod(v))(x),
    "a loop at .* calls back": lambda x: tf.map_fn(lambda v: tf.py_function(abs, [v], v.dtype), x),
    "a branch at": lambda x: tf.cond(x[0, 0] > 0, lambda: x, lambda: x[1:]),
    "complex64": lambda x: tf.abs(tf.complex(x, x)),
    "no operator for `write`": lambda x: (tf.print(x), x),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_refusals_name_the_line_and_keep_the_file(path, reason):
    path.write_bytes(b"before")
    with pytest.raises(tf.errors.UnimplementedError, match=reason) as caught:
        tf.export.to_onnx(REFUSED[reason], path, [Spec([None, 2])])
    assert f"{__file__}:{inspect.getsourcelines(REFUSED[reason])[1]} " in str(caught.value)
    assert os.listdir(path.parent) == [path.name] and path.read_bytes() == b"before"


def test_bad_arguments(path, monkeypatch):
    for function, signature, error, message in [
        (3, [], TypeError, "callable"),
        (tf.sin, None, TypeError, "must list"),
        (tf.sin, [draw(2)], TypeError, "only TensorSpecs"),
        (tf.sin, [Spec(None)], ValueError, "rank"),
        (lambda x: None, [Spec([])], ValueError, "no tensor"),
    ]:
        with pytest.raises(error, match=message):
            tf.export.to_onnx(function, path, signature)
    for folder in (path.parent, f"{path}/"):
        with pytest.raises(IsADirectoryError, match="must name a file"):
            tf.export.to_onnx(tf.sin, folder, [Spec([])])
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"tapeflow\[onnx\]"):
        tf.export.to_onnx(tf.sin, path, [Spec([])])
    assert not os.listdir(path.parent)


def test_saved_model_points_here():
    with pytest.raises(AttributeError, match=r"tf\.export\.to_onnx"):
        _ = tf.saved_model


def test_external_data_is_replaced_with_its_model(path, monkeypatch):
    monkeypatch.setattr(files, "INLINE_BYTES", 1000)
    weights, x = tf.Variable(draw(30, 30)), draw(2, 30)
    function = tf.function(lambda x: x @ weights + weights[0], [Spec([2, 30])])

    def check(matrix):
        assert len(os.listdir(path.parent)) == 2 and path.stat().st_size < matrix.nbytes
        assert_allclose(load(path)(x)[0], x @ matrix + matrix[0], atol=1e-4)

    for scale in (1, 2):
        weights.assign(draw(30, 30) * scale)
        tf.export.to_onnx(function, path)
        check(draw(30, 30) * scale)

    def full_disk(*_):
        raise OSError("no space")

    monkeypatch.setattr(files, "replace_file", full_disk)
    weights.assign(draw(30, 30) * 3)
    with pytest.raises(OSError, match="no space"):
        tf.export.to_onnx(function, path)
    check(draw(30, 30) * 2)
