"""The hooks of the native core, and the Python methods of its types."""

import copy
import inspect
import pickle
import pydoc
import sys
import types

import numpy as np
import pytest

import tapeflow as tf
from tapeflow._src import _native
from tapeflow._src.ir.protocols import GraphVariable, RandomStream
from tapeflow._src.wiring.hook_types import Hooks


def test_native_code_calls_the_hooks_that_are_set():
    before, described = _native.current_hooks(), []

    def describe(value, role):
        described.append(value)
        return before.describe(value, role)

    _native.set_hooks(Hooks(**vars(before) | {"describe": describe}))
    try:
        total = tf.add([1.0, 2.0], 1.0)
    finally:
        _native.set_hooks(before)
    assert [1.0, 2.0] in described and total.numpy().tolist() == [2.0, 3.0]


def test_incomplete_hooks_are_refused_and_change_nothing():
    before = _native.current_hooks()
    with pytest.raises(AttributeError):
        _native.set_hooks(types.SimpleNamespace(compile=None))
    assert _native.current_hooks() is before
    assert tf.function(lambda x: x * 3)(tf.constant(2)).numpy() == 6


@pytest.mark.parametrize("make", [tf.constant, tf.Variable])
def test_operators_run_no_bytecode(make):
    x, calls = make([1.0, 2.0]), []
    for profiler in (None, lambda frame, event, _: event == "call" and calls.append(frame)):
        sys.setprofile(profiler)
        try:
            result = abs(-(2.0 * x + x) / x) > 2.0
        finally:
            sys.setprofile(None)
    assert not calls and result.numpy().all()


def test_an_op_passes_for_a_function():
    assert repr(tf.add) == "<function add>" and inspect.isroutine(tf.add)
    assert list(inspect.signature(tf.add).parameters) == ["x", "y", "name"]
    page = pydoc.render_doc(tf.add, renderer=pydoc.plaintext)
    assert "add(x" in page and tf.add.__doc__.splitlines()[0] in page
    assert pickle.loads(pickle.dumps(tf.add)) is tf.add and copy.deepcopy(tf.add) is tf.add


def test_a_subclass_of_indexed_slices_converts_and_is_traced_by_its_parts():
    class Rows(tf.IndexedSlices):
        pass

    double = tf.function(lambda rows: rows.values * 2)
    for value in (1.0, 2.0):
        rows = Rows(tf.constant([value]), tf.constant([1]), tf.constant([2]))
        np.testing.assert_array_equal(tf.identity(rows), [0.0, value])
        np.testing.assert_array_equal(double(rows), [2 * value])
    assert double.experimental_get_tracing_count() == 1


def test_the_protocols_tell_kinds_of_variable_apart():
    eager = tf.Variable(1.0)
    assert isinstance(tf.random.Generator.from_seed(1).state, RandomStream)
    assert not isinstance(eager, RandomStream) and not isinstance(eager, GraphVariable)
    with tf.Graph().as_default():
        assert isinstance(tf.Variable(1.0), GraphVariable)
