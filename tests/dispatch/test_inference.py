"""Static shapes that are claimed while tracing hold for every call that succeeds."""

import warnings
import zlib

import numpy as np
import pytest
from support import op_table

import tapeflow as tf
from tapeflow._src.ir.sizes import UNKNOWN
from tapeflow._src.ir.trace import Trace
from tapeflow._src.ir.types import TensorType

SIZES = (0, 1, 2, 3, 5, 8)
REFUSALS = (tf.errors.OpError, ValueError, TypeError, IndexError, ZeroDivisionError)


def is_integers(value):
    if type(value) in (list, tuple):
        return len(value) > 0 and all(type(item) is int for item in value)
    return type(value) is int


class Case:
    """A sample of an op, whose shapes and one of whose integer arguments can be replaced."""

    def __init__(self, entry, rng):
        self.function = entry.function(tf)
        sample = entry.samples[rng.integers(len(entry.samples))]
        arrays, self.call = sample.arrays(entry.name)
        self.dtypes = [tf.constant(array).dtype for array in arrays]
        self.shapes = [array.shape for array in arrays]
        given = dict(enumerate(sample.args)) | sample.kwargs
        self.integers = {key: value for key, value in given.items() if is_integers(value)}

    def result_shapes(self, shapes, key=None, value=None):
        """With known shapes, an op's function is what an eager call would trace and compile."""

        def with_value(*args, **kwargs):
            args = list(args)
            if key is not None:
                known = value is not UNKNOWN
                spec = TensorType(tf.int32, np.shape(self.integers[key]))
                (args if type(key) is int else kwargs)[key] = (
                    value if known else trace.placeholder(spec)
                )
            return self.function(*args, **kwargs)

        with Trace() as trace, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            types = map(TensorType, self.dtypes, shapes)
            results = tf.nest.flatten(self.call(with_value, list(map(trace.placeholder, types))))
            return [y.shape for y in results if isinstance(y, tf.Tensor)]

    def check(self, claimed, *call):
        try:
            actual = self.result_shapes(*call)
        except REFUSALS:
            return
        for claim, shape in zip(claimed, actual, strict=True):
            assert claim.is_compatible_with(shape), (call, claim, shape)


def filled(partial, original, rng):
    """Shapes for partial ones. Equal sizes mostly stay equal, or few calls would be valid."""
    new = {n: int(rng.choice([n, *SIZES])) for shape in original for n in shape}
    extra = tuple(int(n) for n in rng.choice(SIZES[1:], rng.integers(3)))
    dropped = rng.integers(2)

    def size(n):
        return new[n] if rng.random() < 0.85 else int(rng.choice(SIZES))

    return [
        (*extra, *map(size, old[dropped:]))
        if dims is None
        else tuple(size(n) if d is UNKNOWN else n for d, n in zip(dims, old, strict=True))
        for dims, old in zip(partial, original, strict=True)
    ]


def check_entry(entry, seed):
    rng = np.random.default_rng([seed, zlib.crc32(entry.name.encode())])
    case = Case(entry, rng)
    try:
        case.result_shapes(case.shapes)
    except tf.errors.OperatorNotAllowedInGraphError:  # The entry reads values in Python.
        return
    for unknown_ranks in (0, 0.5):
        partial = [
            None
            if rng.random() < unknown_ranks
            else tuple(UNKNOWN if rng.random() < 0.6 else n for n in shape)
            for shape in case.shapes
        ]
        claimed = case.result_shapes(partial)  # The sample is valid, so this must not raise.
        case.check(claimed, case.shapes)
        for _ in range(6):
            case.check(claimed, filled(partial, case.shapes, rng))
    for key, value in case.integers.items():
        try:
            claimed = case.result_shapes(case.shapes, key, UNKNOWN)
        except REFUSALS:  # Not every integer may be a tensor: some count the results.
            continue
        for _ in range(6):
            other = np.where(
                rng.random(np.shape(value)) < 0.3, value, rng.integers(-3, 5, np.shape(value))
            )
            case.check(claimed, case.shapes, key, other.tolist())


# The number of the results of `unstack` is a size, which tracing has to know.
ENTRIES = [entry for entry in op_table.load() if entry.name != "unstack"]


@pytest.mark.parametrize("part", range(4))
def test_claims_hold_over_the_op_table(part):
    for entry in ENTRIES[part::4]:
        try:
            check_entry(entry, seed=0)
        except Exception as error:
            error.add_note(f"in {entry.name}")
            raise


def static_shape(function, *shapes):
    specs = [s if isinstance(s, tf.TensorSpec) else tf.TensorSpec(s) for s in shapes]
    shape = tf.function(function, autograph=False).get_concrete_function(*specs).output_shapes
    return None if shape.rank is None else shape.as_list()


AXIS, PAIR = tf.TensorSpec([], tf.int32), tf.TensorSpec([2], tf.int32)


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (tf.reduce_sum, [None], []),
        (lambda x: tf.reduce_sum(x, 0), [None], None),
        (tf.shape, [None], [None]),
        (lambda x: tf.reshape(x, [-1, 2]), [None], [None, 2]),
        (tf.reshape, [None, PAIR], [None, None]),
        (lambda x: tf.zeros(tf.shape(x)), [[None, 3]], [None, 3]),
        (lambda x: tf.transpose(x, [2, 0, 1]), [None], [None] * 3),
        (lambda x, y: tf.concat([x, y], 0), [None, [2, 3]], [None, 3]),
        (lambda x, y: tf.einsum("ab,bc->ac", x, y), [None, None], [None, None]),
        (lambda x, w: tf.nn.conv2d(x, w, 2, "SAME"), [[None] * 4, [3, 3, 2, 7]], [None] * 3 + [7]),
        (tf.add, [[None, 1], [None, 4]], [None, 4]),
        (lambda x: tf.boolean_mask(x, x[:, 0] > 0), [[None, 3]], [None, 3]),
        (tf.squeeze, [[None, 3]], None),
        (tf.expand_dims, [[1, 1], AXIS], [1, 1, 1]),
        (tf.expand_dims, [[8, 5, 5, 3], AXIS], [None] * 5),
        (tf.reduce_sum, [[4, 4, 4], PAIR], [4]),
    ],
)
def test_what_is_proved(function, shapes, expected):
    assert static_shape(function, *shapes) == expected
