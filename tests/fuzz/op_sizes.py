"""An op of the table at new sizes, through templates that other sizes have left behind.

It must give the bits of a fresh compile, and what a program for just those sizes gives.
"""

import dataclasses
import math
import random

import numpy as np
from support import op_table
from support.op_table import Draw, Sample
from support.templates import BUCKETS, forget_templates, without_templates

import tapeflow as tf
from tapeflow import nest

OPS = op_table.load()
FUNCTIONS = [entry.function(tf) for entry in OPS]
_MOST_ELEMENTS = 20_000


def _map(value, function):
    if type(value) in (list, tuple):
        return type(value)(_map(item, function) for item in value)
    return function(value)


def _resized(sample, sizes, static_too):
    def resize(value):
        if isinstance(value, Draw):
            return dataclasses.replace(value, shape=tuple(sizes.get(n, n) for n in value.shape))
        return sizes.get(value, value) if static_too and type(value) is int else value

    keywords = {name: _map(value, resize) for name, value in sample.kwargs.items()}
    return Sample(*_map(sample.args, resize), **keywords)


def _two_resizings(sample, rng):
    """The second mostly stays in the buckets of the first. Sizes that were equal stay so."""
    shapes = [x.shape for x in nest.flatten([sample.args, sample.kwargs]) if isinstance(x, Draw)]
    while True:
        first, second = {}, {}
        for size in sorted({n for shape in shapes for n in shape if n > 1}):
            if rng.random() < 0.8:
                bucket = rng.choices(BUCKETS, [1, 1, 3, 8, 8, 3])[0]
                first[size] = rng.choice(bucket)
                others = rng.choices([bucket, list(first.values()), rng.choice(BUCKETS)], [6, 1, 1])
                second[size] = rng.choice(others[0])
        counts = [
            math.prod(s.get(n, n) for n in shape) for s in (first, second) for shape in shapes
        ]
        if max(counts, default=0) <= _MOST_ELEMENTS:
            static_too = rng.random() < 0.3
            return [_resized(sample, sizes, static_too) for sizes in (first, second)]


def _outcome(function, sample, differentiate):
    """The results and their gradients, or the type of the error."""
    arrays, call = sample.arrays("sizes")
    tensors = list(map(tf.constant, arrays))
    sources = [x for x in tensors if differentiate and x.dtype.is_floating]
    tf.random.set_seed(0)
    try:
        with tf.GradientTape() as tape:
            tape.watch(sources)
            results = nest.flatten(call(function, tensors), expand_composites=True)
        smooth = [y for y in results if tf.is_tensor(y) and y.dtype.is_floating]
        gradients = tape.gradient(smooth, sources, smooth, "zero") if smooth and sources else []
        return [np.asarray(tf.convert_to_tensor(y)) for y in (*results, *gradients)]
    except Exception as error:
        return type(error)


def _bits(outcome):
    if isinstance(outcome, type):
        return outcome
    return [(y.dtype, y.shape, y.tolist() if y.dtype == object else y.tobytes()) for y in outcome]


def _assert_close(actual, expected):
    if isinstance(actual, type) or isinstance(expected, type):
        assert actual is expected
        return
    for got, want in zip(actual, expected, strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        if got.dtype.kind not in "fc":
            np.testing.assert_array_equal(got, want)
            continue
        # Only the order of sums may differ.
        scale = 1 + np.abs(want[np.isfinite(want)]).max(initial=0)
        tolerance = float(np.finfo(got.dtype).eps) ** 0.6
        np.testing.assert_allclose(got, want, tolerance, tolerance * scale)


def trial(seed):
    """The first seeds go through the whole table."""
    rng, entry, function = random.Random(seed), OPS[seed % len(OPS)], FUNCTIONS[seed % len(OPS)]
    earlier, sample = _two_resizings(rng.choice(entry.samples), rng)
    differentiate = entry.derivatives > 0
    try:
        _outcome(function, earlier, differentiate)
        warm = _outcome(function, sample, differentiate)
        forget_templates()
        assert _bits(warm) == _bits(_outcome(function, sample, differentiate))
        with without_templates():
            _assert_close(warm, _outcome(function, sample, differentiate))
    except AssertionError as error:
        calls = [(one.args, one.kwargs) for one in (earlier, sample)]
        raise AssertionError(f"{entry.name} after {calls[0]} on {calls[1]}: {error}") from None
