"""The ops of the table and their gradients on ONNX Runtime, against the NumPy references.

A seeded sample runs by default, and every op with TAPEFLOW_ONNX_OPS=all.
"""

import os
import random
import re
from pathlib import Path

import numpy as np
import pytest
from support import op_table

import tapeflow as tf
from tapeflow._src.ir.interpreter import build, interpret, replay

pytest.importorskip("onnxruntime", reason="needs the onnx extra, and ONNX Runtime")
from support.onnx_files import exported  # noqa: E402

ENTRIES = op_table.load()
if os.environ.get("TAPEFLOW_ONNX_OPS") != "all":
    ENTRIES = random.Random(0).sample(ENTRIES, 20)
MANUAL = (Path(__file__).parents[2] / "docs" / "export.md").read_text()


def listed(heading):
    section = MANUAL.partition(f"### {heading}\n")[2].partition("\n#")[0]
    return set(re.findall(r"`([\w.]+)`", section))


def with_gradients(function):
    def both(*xs):
        moving = [x for x in xs if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(moving)
            ys = function(*xs)
        targets = [y for y in ys if y.dtype.is_floating]
        gradients = tape.gradient(targets, moving, targets, "zero") if targets and moving else []
        return [*ys, *map(tf.convert_to_tensor, gradients)]

    return both


def assert_match(found, expected):
    assert len(found) == len(expected)
    for x, y in zip(found, map(np.asarray, expected), strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        if y.dtype.kind == "f":
            tolerance = {2: 1e-2, 4: 2e-4, 8: 1e-9}[y.dtype.itemsize]
            scale = np.abs(y[np.isfinite(y)]).max(initial=1)
            np.testing.assert_allclose(x, y, rtol=tolerance, atol=tolerance * scale / 10)
        else:
            np.testing.assert_array_equal(x, y)


def calls(entry):
    """For each sample that has real numbers, its arrays and the op as a function of them."""
    for i, sample in enumerate(entry.samples):
        arrays, call = sample.arrays(f"{entry.name}-{i}")
        if entry.name == "linalg.adjoint":  # All its samples are complex.
            arrays = [x.real for x in arrays]

        def op(*xs, call=call):
            results = tf.nest.flatten(call(entry.function(tf), xs), expand_composites=True)
            return list(map(tf.convert_to_tensor, results))

        if all(x.dtype.kind in "biuf" for x in arrays):
            yield arrays, with_gradients(op) if entry.derivatives else op


def on_references(function, arrays):
    """Each primitive runs its NumPy reference, which also spares the compiling."""
    tensors = list(map(tf.constant, arrays))
    graph = build(function, [x.type for x in tensors])
    return function(*tensors) if graph.dynamic else interpret(graph, arrays)


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_op_and_gradient(entry, tmp_path):
    matched, refusals = 0, []
    for arrays, op in calls(entry):
        narrow = [op_table.narrowed(x) for x in arrays]
        for xs in [arrays, narrow] if entry.any_precision else [arrays]:
            specs = [tf.TensorSpec(x.shape, x.dtype) for x in xs]
            try:
                run = exported(op, tmp_path / "op.onnx", *specs)
            except tf.errors.UnimplementedError as error:
                refusals.append(error)
                continue
            assert_match(run(*xs), on_references(op, xs))
            matched += 1
    if not matched:  # One that exports in part may do so only without its gradient.
        assert entry.name in listed("Ops that do not export") | listed("Ops that export in part")
    elif refusals:
        assert entry.name in listed("Ops that export in part"), refusals[0]
    else:
        assert entry.name not in listed("Ops that do not export") | listed(
            "Ops that export in part"
        )


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.name)
def test_unknown_first_sizes(entry, tmp_path):
    """The leading sizes that equal that of the first operand are None, and then take others."""
    usable = ((xs, op) for xs, op in calls(entry) if xs and xs[0].ndim and len(xs[0]))
    arrays, op = next(usable, (None, None))
    if op is None or entry.name in listed("Ops that do not export"):
        pytest.skip("it has no size to leave open")
    arrays = list(map(op_table.narrowed, arrays)) if entry.any_precision else arrays
    count = len(arrays[0])
    free = [x.shape[:1] == (count,) for x in arrays]
    pairs = list(zip(arrays, free, strict=True))
    specs = [tf.TensorSpec([None, *x.shape[1:]] if f else x.shape, x.dtype) for x, f in pairs]
    try:
        run = exported(op, tmp_path / "op.onnx", *specs)
    except tf.errors.UnimplementedError as error:
        assert entry.name in listed("Ops that export in part") | listed("Ops that need sizes"), (
            error
        )
        return
    traced = tf.function(op, autograph=False).get_concrete_function(*specs).graph
    for size in dict.fromkeys([count, 0, 1, 2, 7]):
        xs = [x[np.arange(size) % count] if f else x for x, f in pairs]
        try:
            expected = on_references(lambda *values: replay(traced, values), xs)
        except (tf.errors.InvalidArgumentError, ValueError):
            assert size != count
        else:
            assert_match(run(*xs), expected)
