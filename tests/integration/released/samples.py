"""One of each kind of object that a user can pickle, and what to look at to see that it is whole.

python samples.py ID    pickles them with the installed release, into the folder ID
"""

import importlib
import json
import pickle
import sys
from pathlib import Path

import numpy as np

import tapeflow as tf

MATRIX = np.array([[2.0, 1.0], [1.0, 3.0]], np.float32)
IMAGES = np.linspace(-1, 1, 32, dtype=np.float32).reshape(1, 4, 4, 2)


class Scaled(tf.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.activation = tf.Variable([2.0, -3.0], name="scale"), tf.nn.gelu

    def __call__(self, x):
        return self.activation(x * self.scale)


def squared_error(weights, batch):
    return tf.reduce_sum((batch @ weights) ** 2)


def product(weights, batch):
    return batch @ weights


def doubled(x):
    return 2 * x


def steep(x):
    return x, doubled


def raised(function):
    try:
        function()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def built(layer, *inputs):
    layer(*inputs)
    return layer


def stepped(optimizer, variable):
    optimizer.apply_gradients([(variable * 0.5, variable)])
    return optimizer, variable


def next_step(pair):
    return stepped(*pair)[1]


def fields(value):
    return [type(value).__name__, value._fields, *value]


def error(value):
    kinds = tf.errors.OpError, tf.errors.InvalidArgumentError, ValueError, TypeError
    return [str(value), [isinstance(value, kind) for kind in kinds]]


def tensor(value):
    return [value.dtype.name, value.shape.as_list(), value]


def in_a_trace(function):
    return lambda: tf.function(function, autograph=False)(tf.constant([1.0, 2.0]))


def traced_array(alike):
    @tf.function
    def fill(count):
        array = tf.TensorArray(tf.int32, 2, infer_shape=alike)
        for i in tf.range(count):
            array = array.write(i, tf.stack([i, i + 5]) if alike else tf.range(4, i + 5))
        return array

    return fill(tf.constant(2))


def graph_description():
    with tf.Graph().as_default() as graph, tf.xla.experimental.jit_scope():
        tf.compat.v1.Defun(tf.float32)(doubled)(tf.constant(1.0))
    return graph.as_graph_def()


def profile():
    with tf.profiler.Profile() as result:
        tf.matmul(MATRIX, MATRIX)
    return result


def restored():
    checkpoint = tf.train.Checkpoint(v=tf.Variable(1.0))
    return checkpoint.restore(checkpoint.save("status"))


def _values():
    for dtype in [
        "bool",
        "int8",
        "uint64",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
    ]:
        yield f"tensor of {dtype}", lambda d=dtype: tf.cast(MATRIX, d), tensor
        yield dtype, lambda d=dtype: tf.as_dtype(d), lambda d: d is tf.as_dtype(d.name)
    yield "strings", lambda: tf.constant(["a", "bc"]), tensor
    yield "scalar", lambda: tf.constant(3), tensor
    yield "shape", lambda: tf.TensorShape([None, 2]), repr
    yield "unknown shape", lambda: tf.TensorShape(None), repr
    yield "dimensions", lambda: tf.TensorShape([None, 2]).dims, lambda ds: [d.value for d in ds]
    yield "spec", lambda: tf.TensorSpec([None, 2], tf.int64, "x"), repr
    yield "reference", lambda: tf.constant(MATRIX).ref(), lambda r: r.deref()
    yield (
        "slices",
        lambda: tf.IndexedSlices(tf.constant(MATRIX), tf.constant([2, 0]), tf.constant([3, 2])),
        tf.convert_to_tensor,
    )
    yield (
        "array",
        lambda: tf.TensorArray(tf.float32, 3).write(1, MATRIX),
        lambda array: array.write(0, -MATRIX).stack(),
    )
    yield (
        "growing ragged array",
        lambda: tf.TensorArray(tf.int32, 0, True, infer_shape=False).write(0, [1]).write(1, [2, 3]),
        lambda array: array.write(2, [4]).concat(),
    )
    yield "array from a function", lambda: traced_array(True), lambda array: array.concat()
    yield "ragged array from a function", lambda: traced_array(False), lambda array: array.concat()
    yield "graph description", graph_description, lambda d: [repr(d.node[-1].input), len(d.node)]
    yield "profile", profile, lambda p: [p.rows()[0].kernel.flops, "matmul" in p.table()]
    yield "enum", lambda: tf.UnconnectedGradients.ZERO, lambda x: x is tf.UnconnectedGradients.ZERO
    yield "synchronization", lambda: tf.Variable(1).synchronization, str
    yield "aggregation", lambda: tf.Variable(1).aggregation, str
    yield "physical device", lambda: tf.config.list_physical_devices("CPU")[0], fields
    yield "logical device", lambda: tf.config.list_logical_devices("CPU")[0], fields
    for op in tf.linalg.lu, tf.linalg.qr, tf.linalg.slogdet, tf.math.top_k:
        yield f"result of {op.__name__}", lambda op=op: op(MATRIX), fields
    for op in tf.unique, tf.unique_with_counts:
        yield f"result of {op.__name__}", lambda op=op: op([3, 1, 3]), fields


def _errors():
    failures = {
        "shapes": lambda: tf.ones([2]) + tf.ones([3]),
        "dtypes": lambda: tf.ones([2]) + tf.ones([2], tf.int32),
        "conversion": lambda: tf.constant(1.5, tf.int32),
        "index": lambda: tf.gather([1], 5),
        "position": lambda: tf.TensorArray(tf.int32, 1).read(4),
        "structure": in_a_trace(lambda x: tf.cond(x[0] > 0, lambda: x, lambda: (x, x))),
        "no data": in_a_trace(lambda x: x.numpy()),
        "vectorization": lambda: tf.vectorized_map(
            lambda x: tf.numpy_function(np.sin, [x], tf.float32), MATRIX, False
        ),
    }
    for name, fail in failures.items():
        yield f"error of {name}", lambda fail=fail: raised(fail), error
    yield "not found", lambda: tf.errors.NotFoundError(None, None, "gone"), error
    yield "no convergence", lambda: tf.curvature.ConvergenceError("slow", 0.5), lambda e: e.residual


def _state():
    yield (
        "variable",
        lambda: tf.Variable(MATRIX, trainable=False, name="v", shape=[None, 2]),
        lambda v: [v.name, v.trainable, *tensor(v), v.assign(MATRIX[:1])],
    )
    yield "module", Scaled, lambda m: [m.name, m(MATRIX), m.trainable_variables]
    yield "generator", lambda: tf.random.Generator.from_seed(4), lambda g: g.normal([3])
    yield "checkpoint", lambda: tf.train.Checkpoint(m=Scaled()), lambda c: [c.m(1.0), c.save("c")]
    yield "status", restored, lambda status: type(status).__name__
    initializers = [tf.zeros_initializer(), tf.ones_initializer(), tf.constant_initializer([1, 2])]
    initializers += [tf.random_normal_initializer(seed=1), tf.random_uniform_initializer(seed=1)]
    for each in initializers:
        yield type(each).__name__, lambda each=each: each, lambda each: each([2])
    for name in "SGD", "Adam", "AdamW":
        kind = getattr(tf.optimizers, name)
        yield name, lambda kind=kind: stepped(kind(0.1), tf.Variable(MATRIX)), next_step


def _layers():
    layers, old = tf.layers, tf.compat.v1.nn.rnn_cell
    on_images = [
        layers.Dense(2, tf.nn.relu, kernel_initializer=tf.ones_initializer()),
        layers.Conv2D(2, 3, activation="tanh"),
        layers.BatchNormalization(),
        layers.LayerNormalization(),
        layers.MaxPooling2D(),
        layers.AveragePooling2D(),
        layers.GlobalAveragePooling2D(),
        layers.Dropout(0.5),
        layers.Sequential([layers.Flatten(), layers.Dense(2, "gelu")]),
    ]
    calls = [(type(layer).__name__, layer, [IMAGES]) for layer in on_images]
    calls += [
        ("Embedding", layers.Embedding(3, 2), [np.array([2, 0])]),
        ("LSTMCell", layers.LSTMCell(2), [MATRIX, [MATRIX, MATRIX]]),
        ("GRUCell", layers.GRUCell(2), [MATRIX, [MATRIX]]),
        ("old LSTM", old.BasicLSTMCell(2), [MATRIX, old.LSTMStateTuple(MATRIX, MATRIX)]),
        ("old GRU", old.GRUCell(2), [MATRIX, MATRIX]),
    ]
    for name, layer, x in calls:
        yield name, lambda f=layer, x=x: built(f, *x), lambda f, x=x: [f(*x), f.variables]
    yield "unbuilt layer", lambda: layers.Dense(3), lambda f: f(MATRIX).shape.as_list()
    yield "unbuilt ResNet", tf.models.ResNet50, lambda model: len(model.submodules)


def _functions():
    specs = [tf.TensorSpec([None, 2])] * 2
    yield "function", lambda: tf.function(squared_error), lambda f: f(MATRIX, MATRIX)
    yield (
        "function with settings",
        lambda: tf.function(product, specs, autograph=False, jit_compile=False),
        lambda f: [f(MATRIX, MATRIX), repr(f.input_signature)],
    )
    yield "function of an op", lambda: tf.function(tf.tanh), lambda f: f(MATRIX)
    yield "operator", lambda: tf.Tensor.__add__, lambda f: f(tf.constant(1), 2)
    yield "indexing", lambda: tf.Tensor.__getitem__, lambda f: f(tf.constant([4, 5]), 1)
    yield "method", lambda: tf.Variable(2).assign_add, lambda f: f(3)
    yield "custom gradient", lambda: tf.custom_gradient(steep), lambda f: tf.func.grad(f)(1.0)
    yield (
        "density",
        lambda: tf.curvature.Hessian(squared_error, MATRIX, [MATRIX]).density(2, 1),
        lambda density: density(np.array([5.0])),
    )
    yield "estimate", lambda: tf.curvature.Estimate(1.0, 0.5), fields


# From a name to a function that makes the object, and one that looks at it.
SAMPLES = {
    name: (make, look)
    for group in (_values, _errors, _state, _layers, _functions)
    for name, make, look in group()
}


def observed(name, value):
    """What there is to see of a sample, as a flat list of arrays."""
    tf.random.set_seed(0)
    arrays = map(np.asarray, tf.nest.flatten(SAMPLES[name][1](value)))
    return [x.astype(np.float32) if x.dtype.name == "bfloat16" else x for x in arrays]


def public_callables(folder):
    """The functions and classes that a release exported, as they are now."""
    paths = json.loads((folder / "api.json").read_text())
    found = {}
    for path in paths:
        namespace, _, name = path.rpartition(".")
        if not any(
            part[0].isupper() or part.endswith("_initializer") for part in namespace.split(".")
        ):
            found[path] = getattr(importlib.import_module(namespace), name)
    return {path: value for path, value in found.items() if callable(value)}


def record(folder):
    objects = {}
    for name, (make, _) in SAMPLES.items():
        data = pickle.dumps(make())
        objects[name] = data, observed(name, pickle.loads(data))
    callables = {path: pickle.dumps(value) for path, value in public_callables(folder).items()}
    (folder / "samples.pickle").write_bytes(pickle.dumps((objects, callables)))


if __name__ == "__main__":
    # Under its own name, so that the pickles can find the classes and functions above.
    importlib.import_module("samples").record(Path(__file__).parent / sys.argv[1])
