"""The checks that every op in the table gets."""

import builtins

import numpy as np
import op_table
import pytest
from derivatives import assert_close, check_derivatives

import tapeflow as tf
from tapeflow import nest

OPS = op_table.load()


class Case:
    """A sample of an op, as a function from tensors to a flat list of tensors."""

    def __init__(self, entry, index):
        self.entry, self.name = entry, f"{entry.name}-{index}"
        self.arrays, self.call = entry.samples[index].arrays(self.name)
        self.moving = [
            i for i, x in enumerate(self.arrays) if x.dtype in (np.float64, np.complex128)
        ]

    def __call__(self, *tensors):
        return nest.flatten(self.call(self.entry.function(tf), tensors))

    def tensors(self):
        return [tf.constant(x) for x in self.arrays]

    def expected(self):
        return nest.flatten(self.call(self.entry.reference, self.arrays))


def cases(keep=lambda case: True):
    found = [Case(entry, i) for entry in OPS for i in range(len(entry.samples))]
    return pytest.mark.parametrize("case", list(filter(keep, found)), ids=lambda case: case.name)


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
    sample = case.entry.samples[int(case.name.rpartition("-")[2])]
    examples = [sample.arrays(f"{case.name}/{i}")[0] for i in range(3)]
    count = len(case.arrays)
    for mapped in dict.fromkeys([tuple(range(count)), (0,), (count - 1,)]):

        def call(values, mapped=mapped):
            given = dict(zip(mapped, values, strict=True))
            return case(*(given.get(i, x) for i, x in enumerate(case.tensors())))

        rows = [call([tf.constant(example[i]) for i in mapped]) for example in examples]
        batch = [np.stack([example[i] for example in examples]) for i in mapped]
        assert_close(
            tf.vectorized_map(call, batch), [np.stack(ys) for ys in zip(*rows, strict=True)]
        )


@cases(lambda case: case.moving and case.entry.derivatives)
def test_derivatives_match_finite_differences(case):
    def f(xs):
        given = dict(zip(case.moving, xs, strict=True))
        results = case(*(given.get(i, x) for i, x in enumerate(case.tensors())))
        return [y for y in results if y.dtype in (tf.float64, tf.complex128)]

    check_derivatives(f, [case.arrays[i] for i in case.moving], case.entry.derivatives)


@pytest.mark.parametrize(
    ("entry", "sample", "error"),
    [pytest.param(e, *bad, id=f"{e.name}-{i}") for e in OPS for i, bad in enumerate(e.bad)],
)
def test_bad_input_is_refused(entry, sample, error):
    arrays, call = sample.arrays(entry.name)
    with pytest.raises(getattr(builtins, error, None) or getattr(tf.errors, error)):
        call(op_table.resolve(tf, entry.name), [tf.constant(x) for x in arrays])
