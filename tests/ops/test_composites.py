"""Sparse and ragged tensors: their classes, their bad inputs, and what their products cost."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse

import tapeflow as tf
from tapeflow._src.backends.cpu.instructions import HostCall
from tapeflow._src.ops.ragged import rules

INVALID = tf.errors.InvalidArgumentError
ROWS = [[3, 1, 4], [], [5]]


def test_specs_compare_by_what_they_allow():
    exact = tf.type_spec_from_value(tf.ragged.constant(ROWS))
    loose = tf.RaggedTensorSpec([None, None], tf.int32)
    assert exact == tf.RaggedTensorSpec([3, None], tf.int32) and exact != loose
    assert exact.is_subtype_of(loose) and not loose.is_subtype_of(exact)
    assert exact.most_specific_common_supertype([tf.RaggedTensorSpec([2, None], tf.int32)]) == loose
    for other in tf.RaggedTensorSpec([None, None]), tf.SparseTensorSpec([None, None], tf.int32):
        assert not loose.is_compatible_with(other)
        assert loose.most_specific_common_supertype([other]) is None
    assert isinstance(tf.type_spec_from_value([1.0]), tf.TypeSpec)
    assert len({loose, pickle.loads(pickle.dumps(loose))}) == 1


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_and_components_make_the_same_tensor(clone):
    ragged = tf.ragged.constant(ROWS, row_splits_dtype=tf.int32)[None]
    for x in ragged, ragged.to_sparse():
        spec, parts = tf.type_spec_from_value(x), tf.nest.flatten(x, expand_composites=True)
        for same in clone(x), tf.nest.pack_sequence_as(spec, parts, expand_composites=True):
            assert repr(same) == repr(x) and tf.type_spec_from_value(same) == spec
    assert b"_src" not in pickle.dumps((ragged, ragged.to_sparse()))


def test_text_and_arrays_of_ragged_tensors():
    assert repr(tf.ragged.constant([["a"], []])) == "<tf.RaggedTensor [[b'a'], []]>"
    long = tf.RaggedTensor.from_row_splits(np.arange(2000), [0, 1999, 2000], validate=False)
    assert repr(long) == "<tf.RaggedTensor [[0, 1, 2, ..., 1996, 1997, 1998], [1999]]>"
    assert [row.tolist() for row in tf.ragged.constant(ROWS).numpy()] == ROWS
    assert tf.ragged.constant([[1, 2], [3, 4]]).numpy().shape == (2, 2)


def test_the_shape_of_a_ragged_tensor_has_its_uniform_sizes():
    shape = tf.shape(tf.one_hot(tf.ragged.constant(ROWS), 2))
    assert (int(shape[0]), shape[2:].numpy().tolist(), shape.rank) == (3, [2], 3)
    with pytest.raises(ValueError, match="no one size"):
        shape[1]


def test_an_assertion_compares_ragged_tensors():
    x = tf.ragged.constant(ROWS)
    tf.debugging.assert_equal(x, x)
    with pytest.raises(INVALID, match="did not hold"):
        tf.debugging.assert_less(x, 5)


def test_operators_take_either_operand():
    x = tf.ragged.constant(ROWS)
    for ten in 10, np.int32(10), tf.constant(10), tf.Variable(10):
        assert (ten - x).to_list() == [[7, 9, 6], [], [5]]
    assert (tf.constant(4) == x).to_list() == [[False, False, True], [], [False]]
    assert (x == x[:2]) is False and (x != None) is True  # noqa: E711
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(x)


def test_every_elementwise_op_has_a_ragged_rule():
    """The factories document the shape of their result, which tells the elementwise ones."""
    phrases = "shape and dtype of `x`", "that the operands broadcast to"
    ops = [getattr(space, name) for space in (tf.math, tf.bitwise) for name in space.__all__]
    elementwise = [op for op in ops if any(phrase in op.__doc__ for phrase in phrases)]
    lacking = {op.__name__ for op in elementwise if op not in rules._BY_OP}
    assert len(elementwise) > 50
    assert lacking <= {"cumprod", "cumulative_logsumexp", "l2_normalize", "pow"}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x + tf.ragged.constant([[1], [2], [3, 4]]), INVALID, "rows differ in length"),
        (lambda x: x + [[1], [2]], ValueError, "numbers of rows"),
        (lambda x: x[:, 0], ValueError, "ragged axis cannot be indexed"),
        (lambda x: x[3], IndexError, "out of range"),
        (lambda x: tf.gather(x, [[0], [0], [0]], batch_dims=1), INVALID, "within rows"),
        (tf.transpose, ValueError, "transpose: this op does not take a RaggedTensor"),
        (tf.convert_to_tensor, ValueError, "a RaggedTensor"),
        (lambda x: tf.exp(x.to_sparse()), ValueError, "does not take a SparseTensor"),
    ],
)
def test_bad_uses_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call(tf.ragged.constant(ROWS))


READERS = {
    "to_dense": lambda x: tf.sparse.to_dense(x, validate_indices=False),
    "reorder": tf.sparse.reorder,
    "transpose": tf.sparse.transpose,
    "reshape": lambda x: tf.sparse.reshape(x, [4]),
    "concat": lambda x: tf.sparse.concat(0, [tf.sparse.eye(2), x]),
    "slice": lambda x: tf.sparse.slice(x, [0, 0], [1, 1]),
    "retain": lambda x: tf.sparse.retain(x, [True, False]),
    "add": lambda x: tf.sparse.add(x, x),
    "add_dense": lambda x: tf.sparse.add(x, tf.eye(2)),
    "multiply": lambda x: x * [1.0, 2.0],
    "reduce_sum": tf.sparse.reduce_sum,
    "softmax": tf.sparse.softmax,
    "matmul": lambda x: tf.sparse.sparse_dense_matmul(x, tf.eye(2)),
    "lookup": lambda x: tf.nn.embedding_lookup_sparse(tf.eye(2), x.with_values([0, 1]), None),
    "safe_lookup": lambda x: tf.nn.safe_embedding_lookup_sparse(tf.eye(2), x.with_values([0, 1])),
    "to_ragged": tf.RaggedTensor.from_sparse,
    "to_scipy": tf.sparse.to_scipy,
}


@pytest.mark.parametrize("name", READERS)
def test_an_index_out_of_range_is_an_error(name):
    for index in [0, 2], [1, -1], [2, 0]:
        with pytest.raises(INVALID, match=r"out of range|not in \[0, 2\)"):
            READERS[name](tf.SparseTensor([[0, 0], index], [1.0, 2.0], [2, 2]))


def test_to_dense_validates_the_order_unless_told_not_to():
    for indices, expected in ([[1], [0]], [2, 1]), ([[1], [1]], [0, 2]):
        x = tf.SparseTensor(indices, [1, 2], [2])
        with pytest.raises(INVALID, match="repeated, or out of order"):
            tf.sparse.to_dense(x)
        assert tf.sparse.to_dense(x, validate_indices=False).numpy().tolist() == expected


def test_a_shape_may_have_more_elements_than_int64_counts():
    size = 2**40
    x = tf.SparseTensor([[size - 1, 0], [1, size - 1]], [1.0, 2.0], [size, size])
    total = tf.sparse.add(x, tf.sparse.transpose(tf.sparse.transpose(x)))
    assert total.values.numpy().tolist() == [4, 2]
    with pytest.raises(INVALID, match="cannot count"):
        tf.sparse.reshape(x, [-1])


def test_from_scipy_leaves_its_argument_alone():
    matrix = scipy.sparse.coo_matrix(([1, 2, 4], ([1, 0, 1], [0, 1, 0])))
    x = tf.sparse.from_scipy(matrix, tf.float32)
    assert (x.indices.numpy().tolist(), x.values.numpy().tolist()) == ([[0, 1], [1, 0]], [2, 5])
    assert matrix.data.tolist() == [1, 2, 4]


def test_the_products_and_their_gradients_run_no_python(monkeypatch):
    table = tf.Variable(tf.ones([1000, 3]))
    ids = tf.SparseTensor([[0, 0], [0, 1], [2, 0]], [999, 5, 5], [3, 2])
    edges = tf.SparseTensor([[0, 2], [1, 0]], [1.0, 2.0], [2, 3])
    on_host, run = [], HostCall.__call__

    def noting(call, *args):
        on_host.append(call.primitive.name)
        return run(call, *args)

    monkeypatch.setattr(HostCall, "__call__", noting)
    with tf.GradientTape() as tape:
        tape.watch(edges)
        y = tf.sparse.sparse_dense_matmul(edges, tf.nn.embedding_lookup_sparse(table, ids, None))
    in_table, in_edges = tape.gradient(y, [table, edges])
    assert in_table.values.numpy()[:, 0].tolist() == [1, 1, 1]
    assert in_edges.values.numpy().tolist() == [3, 3]
    assert on_host == []
    tf.math.zeta(2.0, 1.0).numpy()  # This does go to NumPy, which shows that such a call is seen.
    assert "zeta" in on_host


def test_a_sparse_tensor_is_not_split_into_endless_parts():
    with pytest.raises(ValueError, match="may return up to"):
        tf.sparse.split(tf.sparse.from_dense([1, 0, 2]), 2**70, 0)
