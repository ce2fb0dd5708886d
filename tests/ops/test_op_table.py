"""The checks that every op in the table gets."""

import builtins

import numpy as np
import pytest
from support import op_table
from support.derivatives import assert_close, check_derivatives, reverse

import tapeflow as tf
from tapeflow import nest

OPS = op_table.load()
# These make complex numbers of their arguments, and no complex dtype has 16-bit parts.
NO_HALVES = ("complex", "signal.rfft")


class Case:
    """A sample of an op, as a function from tensors to a flat list of tensors."""

    def __init__(self, entry, index):
        self.entry, self.name = entry, f"{entry.name}-{index}"
        self.sample, self.first = entry.samples[index], index == 0
        self.arrays, self.call = self.sample.arrays(self.name)
        self.moving = [
            i for i, x in enumerate(self.arrays) if x.dtype in (np.float64, np.complex128)
        ]

    @property
    def takes_halves(self):
        real = self.moving and all(self.arrays[i].dtype == float for i in self.moving)
        return real and self.entry.any_precision and not self.name.startswith(NO_HALVES)

    def of_moving(self, xs, tensors=None):
        """The differentiable results, as a function of the differentiable arguments."""
        given = dict(zip(self.moving, xs, strict=True))
        results = self(*(given.get(i, x) for i, x in enumerate(tensors or self.tensors())))
        return [y for y in results if y.dtype in (tf.float64, tf.complex128)]

    def examples(self, count):
        """Other draws of the arguments."""
        return [self.sample.arrays(f"{self.name}/{i}")[0] for i in range(count)]

    def __call__(self, *tensors):
        return nest.flatten(self.call(self.entry.function(tf), tensors))

    def tensors(self):
        return [tf.constant(x) for x in self.arrays]

    def expected(self):
        return nest.flatten(self.call(self.entry.reference, self.arrays))


def cases(keep=lambda case: True):
    found = [Case(entry, i) for entry in OPS for i in range(len(entry.samples))]
    return pytest.mark.parametrize("case", list(filter(keep, found)), ids=lambda case: case.name)


def stacked(rows):
    return [np.stack(column) for column in zip(*rows, strict=True)]


@cases()
def test_value_eagerly_and_compiled(case):
    eager = case(*case.tensors())
    assert_close(eager, case.expected())
    compiled = tf.function(case, autograph=False)(*case.tensors())
    assert [y.dtype for y in compiled] == [y.dtype for y in eager]
    assert_close(compiled, case.expected())


@cases(lambda case: case.moving and case.entry.any_precision)
def test_value_in_single_precision(case):
    singles = list(map(op_table.narrowed, case.arrays))
    doubles = [x.astype(like.dtype) for x, like in zip(singles, case.arrays, strict=True)]
    expected = nest.flatten(case.call(case.entry.reference, doubles))
    assert_close(case(*map(tf.constant, singles)), expected, 2e-5)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=repr)
@cases(lambda case: case.first and case.takes_halves)
def test_value_in_half_precision(case, dtype):
    halves = [x.astype(dtype.as_numpy_dtype) if x.dtype == float else x for x in case.arrays]
    doubles = [x.astype(like.dtype) for x, like in zip(halves, case.arrays, strict=True)]
    expected = nest.flatten(case.call(case.entry.reference, doubles))
    assert_close(case(*map(tf.constant, halves)), expected)


@pytest.mark.parametrize("known_rank", [True, False])
@cases(lambda case: case.arrays)
def test_value_when_traced_for_unknown_sizes(case, known_rank):
    shapes = [[None] * x.ndim if known_rank else None for x in case.arrays]
    signature = [tf.TensorSpec(s, x.dtype) for s, x in zip(shapes, case.arrays, strict=True)]
    static = []

    def traced(*tensors):
        results = case(*tensors)
        static.extend(y.shape for y in results)
        return results

    results = tf.function(traced, signature, autograph=False)(*case.tensors())
    assert_close(results, case.expected())
    assert all(s.is_compatible_with(y.shape) for s, y in zip(static, results, strict=True))


@cases(lambda case: case.arrays and case.entry.fixed_shapes)
def test_batching_matches_a_loop(case):
    examples, count = case.examples(3), len(case.arrays)
    for mapped in dict.fromkeys([tuple(range(count)), (0,), (count - 1,)]):

        def call(values, mapped=mapped):
            given = dict(zip(mapped, values, strict=True))
            return case(*(given.get(i, x) for i, x in enumerate(case.tensors())))

        rows = [call([tf.constant(example[i]) for i in mapped]) for example in examples]
        batch = [np.stack([example[i] for example in examples]) for i in mapped]
        assert_close(tf.vectorized_map(call, batch), stacked(rows))


@cases(lambda case: case.moving and case.entry.derivatives)
def test_derivatives_match_finite_differences(case):
    check_derivatives(case.of_moving, [case.arrays[i] for i in case.moving], case.entry.derivatives)


@cases(lambda case: case.first and case.moving and case.entry.derivatives)
def test_a_gradient_is_the_same_compiled_for_unknown_sizes_and_vectorized(case):
    def gradient(*tensors):
        def squares(xs):
            return [y * y for y in case.of_moving(xs, tensors)]

        return reverse(squares, None)([tensors[i] for i in case.moving])

    examples = case.examples(2)
    rows = [gradient(*map(tf.constant, example)) for example in examples]
    signature = [tf.TensorSpec([None] * x.ndim, x.dtype) for x in case.arrays]
    assert_close(tf.function(gradient, signature, autograph=False)(*examples[0]), rows[0])
    if case.entry.fixed_shapes:
        batch = tf.vectorized_map(lambda xs: gradient(*xs), stacked(examples))
        assert_close(batch, stacked(rows))


@pytest.mark.parametrize(
    ("entry", "sample", "error"),
    [pytest.param(e, *bad, id=f"{e.name}-{i}") for e in OPS for i, bad in enumerate(e.bad)],
)
def test_bad_input_is_refused(entry, sample, error):
    arrays, call = sample.arrays(entry.name)
    with pytest.raises(getattr(builtins, error, None) or getattr(tf.errors, error)):
        call(op_table.resolve(tf, entry.name), [tf.constant(x) for x in arrays])
