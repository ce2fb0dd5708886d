"""Keras's numpy, math, linalg, nn and image ops on the back end, against NumPy and SciPy."""

import inspect
import operator

import numpy as np
import pytest
from support.keras_cases import CASES, UNIT, A

import tapeflow as tf
from tapeflow import keras

ops = keras.ops
# These are composed so that their derivatives hold at a tie, at 0, or through a loop or a sort.
DIFFERENTIATED = [
    "logaddexp",
    "sinc",
    "sparsemax",
    "quantile",
    "linalg.lu_factor",
    "image.map_coordinates",
]
BATCHED = ["gcd", "take_along_axis", "quantile", "conv_transpose", "image.affine_transform"]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


def op_of(case):
    function = operator.attrgetter(case.name)(ops)
    return lambda *operands: function(*operands, **case.options)


def assert_matches(actual, expected):
    several = isinstance(actual, tuple | list)
    for x, y in zip(actual, expected, strict=True) if several else [(actual, expected)]:
        assert x.shape == np.shape(y)
        # Floats meet this tolerance only if every step kept 64 bits.
        np.testing.assert_allclose(x, y, rtol=1e-10, atol=1e-12)


def reference(case, operands):
    with np.errstate(all="ignore"):
        return case.reference(*operands)


@each(CASES)
def test_values_at_unknown_sizes(case):
    specs = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in case.operands]
    function = tf.function(op_of(case), specs, autograph=False)
    assert_matches(function(*case.operands), reference(case, case.operands))


@each([case for case in CASES if not case.sized_by_data])
def test_known_sizes_give_known_sizes(case):
    traced = tf.function(op_of(case), autograph=False).get_concrete_function(*case.operands)
    assert all(y.shape.is_fully_defined() for y in tf.nest.flatten(traced.structured_outputs))


@each([case for case in CASES if case.smooth and case.name in DIFFERENTIATED])
def test_second_derivatives(case):
    def floats(*operands):
        return [y for y in tf.nest.flatten(op_of(case)(*operands)) if y.dtype.is_floating]

    function = tf.function(floats, autograph=False)
    tf.debugging.check_gradients(
        function, tuple(map(tf.constant, case.operands)), modes=["reverse"]
    )


@each([case for case in CASES if case.name in BATCHED])
def test_batching(case):
    first, *rest = case.operands
    examples = np.stack([first, np.flip(first)])
    results = tf.vectorized_map(
        lambda x: op_of(case)(x, *rest), examples, fallback_to_while_loop=False
    )
    for i, example in enumerate(examples):
        result = tf.nest.map_structure(operator.itemgetter(i), results)
        assert_matches(result, reference(case, [example, *rest]))


@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        ("add", ["int8", "uint8"], "int16"),
        ("add", ["int32", "float16"], "float16"),
        ("add", ["bfloat16", "float16"], "float32"),
        ("add", ["bool", "bool"], "bool"),
        ("add", ["uint8", 1], "uint8"),
        ("add", ["bool", 1], "int32"),
        ("add", ["int8", 0.5], "float32"),
        ("add", ["bfloat16", 0.5], "bfloat16"),
        ("add", ["float16", 1j], "complex64"),
        ("add", ["int64", "int8"], "int64"),
        ("add", ["int64", "float32"], "float32"),
        ("add", ["float64", "float32"], "float64"),
        ("add", ["float64", "complex64"], "complex128"),
        ("divide", ["int8", "int8"], "float32"),
        ("matmul", ["int8", "int8"], "int32"),
        ("sum", ["uint8"], "uint32"),
        ("mean", ["bool"], "float32"),
    ],
)
def test_promotion(op, operands, expected):
    def call():
        return getattr(ops, op)(*[tf.ones([2], x) if isinstance(x, str) else x for x in operands])

    assert (
        tf.function(call, autograph=False).get_concrete_function().structured_outputs.dtype
        == expected
    )


@pytest.mark.parametrize("module", ["numpy", "math", "linalg", "nn", "image"])
def test_parameters_are_those_that_keras_passes(module):
    import keras.src.ops as front

    from keras_tapeflow.src import ops as back

    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    ours, theirs = vars(getattr(back, module)), vars(getattr(front, module))
    names = {name for name in ours.keys() & theirs.keys() if inspect.isfunction(ours[name])}
    different = {name for name in names if parameters(ours[name]) != parameters(theirs[name])}
    assert len(names) > 10 and different <= {"multi_hot"}  # Keras reworks its arguments first.


def test_a_saturated_softmax_keeps_its_gradient_in_a_cross_entropy():
    def loss(logits):
        return ops.sum(ops.sparse_categorical_crossentropy([0], ops.softmax(logits)))

    value, gradient = tf.func.value_and_grad(loss)(tf.constant([[0.0, 200.0]]))
    assert float(value) == 200 and gradient.numpy().tolist() == [[-1, 1]]


def categorical(z):
    return -(UNIT * (z - np.log(np.exp(z).sum(1, keepdims=True)))).sum(1)


def binary(z):
    return np.log1p(np.exp(z)) - UNIT * z


@pytest.mark.parametrize(
    ("head", "loss", "from_logits", "expected"),
    [
        (ops.softmax, ops.categorical_crossentropy, True, categorical),
        (ops.sigmoid, ops.binary_crossentropy, True, binary),
        (ops.sigmoid, ops.categorical_crossentropy, False, categorical),
        (ops.softmax, ops.binary_crossentropy, False, binary),
        (lambda x: ops.softmax(x, 0), ops.categorical_crossentropy, False, categorical),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_a_head_that_does_not_suit_the_loss_lends_its_logits_and_warns(
    head, loss, from_logits, expected, wrap
):
    with pytest.warns(UserWarning, match="Was this intended"):
        result = wrap(lambda z: loss(UNIT, head(z), from_logits))(tf.constant(A))
    assert_matches(result, expected(A))


def test_a_traced_op_lends_its_logits_only_to_its_own_loss():
    def losses(z):
        return [ops.categorical_crossentropy(UNIT, f(z), True) for f in (tf.nn.softmax, tf.sigmoid)]

    with pytest.warns(UserWarning, match="from_logits=True.*softmax") as caught:
        own, other = tf.function(losses)(tf.constant(A))
    assert len(caught) == 1
    assert_matches(own, categorical(A))
    assert_matches(other, categorical(1 / (1 + np.exp(-A))))


def test_a_label_that_is_no_class_is_not_in_the_top_k():
    scores = np.float32([[0, 1, 2]] * 5)
    hits = ops.in_top_k(np.array([-1, 2, -100, 255, 0]), scores, 2)
    assert hits.numpy().tolist() == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.take(A, [3], axis=0), "out of range|not in"),
        (lambda: ops.take(A, [-4], axis=0), "out of range|not in"),
        (lambda: ops.take(A, np.uint32([2**32 - 1]), axis=0), "out of range|not in"),
        (lambda: ops.take(A, [0.5]), "integers"),
        (lambda: ops.max(A[:0], axis=0), "empty"),
        (lambda: ops.quantile(A, 0.5, method="best"), "Unknown `method`"),
        (lambda: ops.cholesky(-np.eye(2)), "positive definite"),
        (lambda: ops.conv(np.ones((1, 2, 1)), np.ones((3, 1, 1))), "empty output"),
        (lambda: ops.binary_crossentropy(UNIT, UNIT[:, :1]), "same shape"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=message):
        call()
