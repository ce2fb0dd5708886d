"""Records what a library does with the op table. Usage: observe.py MODULE FILE [PATTERN]

It runs under TensorFlow's interpreter too, so it imports nothing of tapeflow itself.
"""

import importlib
import inspect
import logging
import pickle
import re
import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[2]))
from support import op_table  # noqa: E402


def attempt(function, *args):
    """The function's result, or the names of its exception's classes and the message."""
    try:
        return function(*args)
    except Exception as error:
        return {"raises": [cls.__name__ for cls in type(error).__mro__], "says": str(error)[:200]}


def plain(tf, tensor):
    array = np.asarray(tf.convert_to_tensor(tensor))
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def values(tf, f, arrays):
    results = map(tf.convert_to_tensor, f(*map(tf.constant, arrays)))
    return [(y.dtype.name, plain(tf, y)) for y in results]


def static_shapes(tf, f, arrays):
    """The shapes of the results while tracing, when the first size of each argument is unknown."""
    shapes = []

    def traced(*tensors):
        shapes[:] = [None if y.shape.rank is None else y.shape.as_list() for y in f(*tensors)]

    specs = [tf.TensorSpec([None, *x.shape[1:]][: x.ndim], tf.as_dtype(x.dtype)) for x in arrays]
    tf.function(traced, autograph=False).get_concrete_function(*specs)
    return shapes


def gradients(tf, f, arrays):
    tensors, rng = list(map(tf.constant, arrays)), np.random.default_rng(0)
    sources = [x for x in tensors if x.dtype in (tf.float64, tf.complex128)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        targets = [y for y in f(*tensors) if y.dtype in (tf.float64, tf.complex128)]
    draws = [op_table.Draw(tuple(y.shape), dtype=y.dtype.name) for y in targets]
    found = tape.gradient(targets, sources, [tf.constant(draw.array(rng)) for draw in draws])
    return [None if g is None else plain(tf, g) for g in found]


def signature(tf, name):
    function = op_table.resolve(tf, name)
    parameters = inspect.signature(function).parameters.values() if callable(function) else ()

    def default(value):
        simple = isinstance(value, bool | int | float | str | tuple | list | None)
        if simple:
            return value
        return getattr(value, "name", getattr(value, "__name__", type(value).__name__))

    return [
        ("*" if p.kind is p.VAR_POSITIONAL else "**" if p.kind is p.VAR_KEYWORD else p.name)
        + ("" if p.default is p.empty else f"={default(p.default)!r}")
        for p in parameters
    ]


def observe_entry(tf, entry):
    """Yields (aspect, which case, observation)."""
    for i, sample in enumerate(entry.samples):
        arrays, call = sample.arrays(f"{entry.name}-{i}")

        def f(*tensors, call=call):
            return tf.nest.flatten(call(entry.function(tf), tensors))

        yield "value", f"sample {i}", attempt(values, tf, f, arrays)
        yield "shape", f"sample {i}", attempt(static_shapes, tf, f, arrays)
        if any(x.dtype in (np.float64, np.complex128) for x in arrays):
            if entry.any_precision:
                singles = list(map(op_table.narrowed, arrays))
                yield "value", f"sample {i} in float32", attempt(values, tf, f, singles)
            if entry.derivatives:
                yield "gradient", f"sample {i}", attempt(gradients, tf, f, arrays)
    for i, (sample, _) in enumerate(entry.bad):
        arrays, call = sample.arrays(entry.name)

        def refused(arrays=arrays, call=call):
            call(op_table.resolve(tf, entry.name), map(tf.constant, arrays))

        yield "error", f"bad input {i}", attempt(refused)


def main(module, path, pattern=""):
    logging.disable(logging.WARNING)
    tf, records = importlib.import_module(module), {}
    for name in filter(re.compile(pattern).search, op_table.listed_names()):
        records[name, "signature", ""] = attempt(signature, tf, name)
    for entry in op_table.load():
        if re.search(pattern, entry.name):
            for aspect, case, seen in observe_entry(tf, entry):
                records[entry.name, aspect, case] = seen
    Path(path).write_bytes(pickle.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
