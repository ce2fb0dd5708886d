"""`import tapeflow` loads little, and every name still works in a process that used no other."""

import subprocess
import sys

import pytest

import tapeflow as tf


def run(code):
    subprocess.run([sys.executable, "-c", f"import sys, tapeflow as tf\n{code}"], check=True)


def test_slow_modules_wait_for_their_first_use():
    run("""
slow = {"scipy", "llvmlite", "optree"}
slow |= {"tapeflow._src.graph_mode", "tapeflow._src.control_flow"}
assert not slow & sys.modules.keys(), slow & sys.modules.keys()
assert tf.nn.relu and "tapeflow._src.graph_mode" not in sys.modules
assert tf.Graph and "tapeflow._src.graph_mode" in sys.modules
assert tf.exp(0.0) == 1 and "ml_dtypes" not in sys.modules
""")


def test_the_import_leaves_out_derivatives_batching_and_unknown_shapes():
    run("""
slow = "autodiff.jvp", "batching", "deferred.pending", "ops.array.masks", "ops.array.shapes"
assert not [name for name in slow if f"tapeflow._src.{name}" in sys.modules]
assert tf.GradientTape and "tapeflow._src.transforms.vectorized" not in sys.modules
""")


def test_the_garbage_collector_is_left_as_it_was():
    run("import gc\nassert gc.isenabled()")
    code = "import gc; gc.disable(); import tapeflow; assert not gc.isenabled()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_function_converts_control_flow_as_the_first_thing_used(tmp_path):
    (tmp_path / "script.py").write_text("""
from tapeflow import constant, function

@function
def magnitude(x):
    return x if x > 0 else -x

assert int(magnitude(constant(-2))) == 2
""")
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True)


@pytest.mark.parametrize(
    "doubled",
    [
        "tf.vectorized_map(lambda x: x + x, x)",
        "tf.parallel_for.pfor(lambda i: x[i] + x[i], 2)",
        "tf.map_fn(lambda x: x + x, x)",
        "tf.recompute_grad(lambda x: x + x)(x)",
        "tf.custom_gradient(lambda x: (x + x, lambda g: g + g))(x)",
        "tf.func.vmap(lambda x: x + x)(x)",
        "(x + x)[x > 0]",
        "(x + [x[0], x[1]])",
    ],
)
def test_a_transform_or_an_operator_works_as_the_first_thing_used(doubled):
    run(f"x = tf.constant([1.0, 2.0])\nassert {doubled}.numpy().tolist() == [2, 4]")


def test_names_that_are_not_loaded_yet_are_listed():
    run("""
assert {"Graph", "einsum", "constant"} <= set(dir(tf))
from tapeflow import *
assert vectorized_map is tf.vectorized_map
""")


def test_a_name_is_the_same_however_it_is_reached():
    assert tf.einsum is tf.linalg.einsum and not hasattr(tf, "no_such_name")


def test_every_form_of_import_works():
    run("""
import math
import tapeflow.math
import tapeflow.func.jacobians
from tapeflow import *
from tapeflow.compat.v1.nn import rnn_cell
from tapeflow.nn import relu
from tapeflow.signal import *
assert relu is tf.nn.relu and tapeflow.math.exp is exp and fft is tf.signal.fft
assert math.__name__ == "math" and callable(tf.func.laplacian)
""")


def test_a_class_that_was_never_named_has_its_public_path():
    run("""
x = tf.ones([2])
assert repr(type(x.shape)) == "<class 'tapeflow.TensorShape'>"
assert type(tf.linalg.qr([[1.0]])).__module__ == "tapeflow.linalg"
""")
