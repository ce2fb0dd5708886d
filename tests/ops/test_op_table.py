"""The checks that every op in the table gets."""

import builtins
import functools
import inspect

import numpy as np
import pytest
from support import op_table
from support.comparisons import assert_close
from support.derivatives import check_derivatives, reverse

import tapeflow as tf
from tapeflow import nest

OPS = op_table.load()
# These make complex numbers of their arguments, and no complex dtype has 16-bit parts.
NO_HALVES = ("complex", "signal.rfft", "signal.stft")


class Case:
    """A sample of an op, as a function of the sample's tensors."""

    def __init__(self, entry, index):
        self.entry, self.name = entry, f"{entry.name}-{index}"
        self.sample, self.first = entry.samples[index], index == 0
        self.arrays, self.call = self.sample.arrays(self.name)
        self.moving = self.positions(np.float64, np.complex128)

    def positions(self, *dtypes):
        return [i for i, x in enumerate(self.arrays) if x.dtype in dtypes]

    @property
    def takes_halves(self):
        real = self.moving and all(self.arrays[i].dtype == float for i in self.moving)
        return real and self.entry.any_precision and not self.name.startswith(NO_HALVES)

    def __call__(self, *tensors):
        return self.call(self.entry.function(tf), tensors)

    def tensors(self):
        return [tf.constant(x) for x in self.arrays]

    def replacing(self, positions, values, tensors=None):
        """The results when the arguments at `positions` are `values`."""
        given = dict(zip(positions, values, strict=True))
        return self(*(given.get(i, x) for i, x in enumerate(tensors or self.tensors())))

    def of_moving(self, xs, tensors=None):
        """A list of differentiable results, as a function of the differentiable arguments."""
        results = nest.flatten(self.replacing(self.moving, xs, tensors))
        if smooth := [y for y in results if y.dtype in (tf.float64, tf.complex128)]:
            return smooth
        # Truths and positions have no derivative, so they serve as factors of one that does.
        return [tf.cast(y, xs[0].dtype) * tf.reduce_sum(xs[0] * xs[0]) for y in results]

    def examples(self, count):
        """Other draws of the arguments."""
        return [self.sample.arrays(f"{self.name}/{i}")[0] for i in range(count)]

    @functools.cached_property
    def expected(self):
        return self.call(self.entry.reference, self.arrays)

    def check_in_lower_precision(self, dtype):
        """The reference computes in double precision, from the same rounded arguments."""
        lower = {"float64": dtype, "complex128": np.complex64}
        arrays = [x.astype(lower.get(x.dtype.name, x.dtype)) for x in self.arrays]
        doubles = [x.astype(like.dtype) for x, like in zip(arrays, self.arrays, strict=True)]
        asked_for = [x for x in self.sample.args if isinstance(x, str)]

        def rounded(y):
            y = np.asarray(y)
            return y if y.dtype.name in asked_for else y.astype(lower.get(y.dtype.name, y.dtype))

        expected = nest.map_structure(rounded, self.call(self.entry.reference, doubles))
        assert_close(self(*map(tf.constant, arrays)), expected, 2e-5)


CASES = [Case(entry, i) for entry in OPS for i in range(len(entry.samples))]
SAMPLED_IN_DOUBLES = {case.entry.name for case in CASES if case.moving}


def cases(keep=lambda case: True):
    return pytest.mark.parametrize("case", list(filter(keep, CASES)), ids=lambda case: case.name)


def stacked(rows):
    return nest.map_structure(lambda *column: np.stack(column), *rows)


def test_every_entry_has_samples_and_bad_inputs():
    assert [entry.name for entry in OPS if not (entry.samples and entry.bad)] == []


@cases()
def test_value_eagerly_and_compiled(case):
    assert_close(case(*case.tensors()), case.expected)
    assert_close(tf.function(case, autograph=False)(*case.tensors()), case.expected)


@cases(lambda case: case.moving and case.entry.any_precision)
def test_value_in_single_precision(case):
    case.check_in_lower_precision(np.float32)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16], ids=repr)
@cases(lambda case: case.first and case.takes_halves)
def test_value_in_half_precision(case, dtype):
    case.check_in_lower_precision(dtype.as_numpy_dtype)


@pytest.mark.parametrize("known_rank", [True, False])
@cases(lambda case: case.arrays)
def test_value_when_traced_for_unknown_sizes(case, known_rank):
    shapes = [[None] * x.ndim if known_rank else None for x in case.arrays]
    signature = [tf.TensorSpec(s, x.dtype) for s, x in zip(shapes, case.arrays, strict=True)]
    static = []

    def traced(*tensors):
        results = case(*tensors)
        static.extend((y.dtype, y.shape) for y in nest.flatten(results))
        return results

    results = tf.function(traced, signature, autograph=False)(*case.tensors())
    assert_close(results, case.expected)
    for (dtype, shape), y in zip(static, nest.flatten(results), strict=True):
        assert dtype == y.dtype and shape.is_compatible_with(y.shape)


@cases(lambda case: case.arrays and case.entry.fixed_shapes)
def test_batching_matches_a_loop(case):
    examples, count = case.examples(3), len(case.arrays)
    for mapped in dict.fromkeys([tuple(range(count)), (0,), (count - 1,)]):
        call = functools.partial(case.replacing, mapped)
        rows = [call([tf.constant(example[i]) for i in mapped]) for example in examples]
        batch = [np.stack([example[i] for example in examples]) for i in mapped]
        assert_close(tf.vectorized_map(call, batch), stacked(rows))


@cases(lambda case: case.moving and case.entry.derivatives)
def test_derivatives_match_finite_differences(case):
    arrays = [case.arrays[i] for i in case.moving]
    # The gradient of an empty argument holds no numbers to differentiate again.
    order = case.entry.derivatives if any(x.size for x in arrays) else 1
    check_derivatives(case.of_moving, arrays, order)


def has_derivatives_in_float32_only(case):
    if case.entry.name in SAMPLED_IN_DOUBLES or not (case.first and case.entry.derivatives):
        return False
    return case.positions(np.float32) and nest.flatten(case.expected)[0].dtype == np.float32


@cases(has_derivatives_in_float32_only)
def test_derivatives_of_float32_samples_match_finite_differences_in_float64(case):
    singles = case.positions(np.float32)
    doubles = [case.arrays[i].astype(np.float64) for i in singles]
    check_derivatives(lambda xs: nest.flatten(case.replacing(singles, xs)), doubles, order=1)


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
    op, tensors = op_table.resolve(tf, entry.name), [tf.constant(x) for x in arrays]
    call(inspect.signature(op).bind, tensors)  # A miscounted argument is a TypeError too.
    with pytest.raises(getattr(builtins, error, None) or getattr(tf.errors, error)):
        call(op, tensors)
