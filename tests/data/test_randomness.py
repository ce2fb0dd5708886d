"""Shuffling, sampling, and random ops in a dataset's functions."""

import collections
import sys

import numpy as np
import pytest
from scipy import stats

import tapeflow as tf

Dataset = tf.data.Dataset


def values(dataset):
    return [np.asarray(x).tolist() for x in dataset]


def one_by_one(count):
    """A range that is not made of rows of arrays."""
    return Dataset.range(count).concatenate(Dataset.range(0))


@pytest.mark.parametrize("buffer_size", [2, 100, 4500, 9000, tf.data.UNKNOWN_CARDINALITY])
def test_one_seed_gives_arrays_and_streams_the_same_order(buffer_size):
    count = 5000
    rows, stream = (x(count).shuffle(buffer_size, 3).repeat(2) for x in (Dataset.range, one_by_one))
    order = np.concatenate(list(rows.batch(777).as_numpy_iterator()))
    assert order.tolist() == stream.batch(2 * count).get_single_element().numpy().tolist()
    first, second = order.reshape(2, count)
    assert sorted(first) == sorted(second) == list(range(count)) and (first != second).any()
    if 0 < buffer_size < count:  # An element cannot leave the buffer before it has entered it.
        assert 0.9 * buffer_size < (first - np.arange(count)).max() + 1 <= buffer_size


@pytest.mark.parametrize(("buffer_size", "orders"), [(4, 24), (2, 8)])
def test_every_order_that_the_buffer_allows_is_as_likely(buffer_size, orders):
    passes = Dataset.range(4).shuffle(buffer_size, seed=0).repeat(1200).batch(4)
    counts = collections.Counter(map(tuple, values(passes)))
    assert len(counts) == orders and stats.chisquare(list(counts.values())).pvalue > 0.001


def test_each_pass_has_another_order_unless_that_is_turned_off():
    shuffled = Dataset.range(30).shuffle(30, seed=1)
    assert len({str(values(shuffled.batch(7))) for _ in range(3)}) == 3
    fixed = Dataset.range(30).shuffle(30, reshuffle_each_iteration=False)
    assert values(fixed) * 2 == values(fixed.repeat(2)) != list(range(30)) * 2
    assert sorted(values(fixed.take(10)) + values(fixed.skip(10))) == list(range(30))
    assert any(a != b for a, b in Dataset.zip(shuffled, shuffled))


def test_shuffling_keeps_the_parts_of_an_element_together():
    pairs = Dataset.zip(Dataset.from_tensor_slices(np.arange(50) * 2), Dataset.range(50))
    for doubled, numbers in pairs.shuffle(9).batch(8).as_numpy_iterator():
        assert (doubled == 2 * numbers).all()


def test_shuffling_and_batching_arrays_runs_no_python_for_each_element():
    def calls(batch_size):
        count = 4 * batch_size
        table = Dataset.from_tensor_slices({"x": np.ones((count, 2)), "name": ["a"] * count})
        dataset = table.cache().enumerate().shuffle(count // 2).repeat(2).skip(1).batch(batch_size)
        events = []
        sys.setprofile(lambda *event: events.append(None))
        try:
            assert sum(1 for _ in dataset) == 8
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(1000) < 1.2 * calls(10)


def test_set_seed_repeats_a_pipeline_whatever_its_threads():
    def passes(threads):
        tf.random.set_seed(5)
        noisy = Dataset.range(20).shuffle(20).map(lambda x: (x, tf.random.uniform([])), threads)
        noisy = noisy.prefetch(3) if threads else noisy
        return [
            [(int(x), float(noise), float(tf.random.uniform([]))) for x, noise in noisy]
            for _ in range(2)
        ]

    first, second = passes(None)
    assert passes(4) == [first, second]
    assert len({draw for _, *draws in first + second for draw in draws}) == 80


def test_ops_with_one_seed_draw_alike_and_others_do_not():
    def draws(_):
        seeded = [tf.random.uniform([], seed=1) for _ in range(2)]
        python = tf.py_function(lambda: 0.0, [], tf.float32)
        return *seeded, tf.random.uniform([]) + python, tf.random.uniform([])

    a, b, c, d = Dataset.range(30).map(draws).batch(30).get_single_element()
    assert values(a) == values(b) and len({*values(a), *values(c), *values(d)}) == 90


def test_datasets_that_a_function_makes_are_shuffled_anew():
    inner = Dataset.range(20).shuffle(20)
    for function in lambda _: inner, lambda _: Dataset.range(20).shuffle(20):
        assert len(set(map(tuple, values(Dataset.range(3).flat_map(function).batch(20))))) == 3


def test_sampling_follows_the_weights_and_loses_nothing():
    sources = [Dataset.from_tensors(i).repeat() for i in range(3)]
    picks = values(Dataset.sample_from_datasets(sources, [1.0, 0.0, 3.0], seed=0).take(2000))
    assert picks.count(1) == 0 and stats.binomtest(picks.count(0), 2000, 0.25).pvalue > 0.001
    finite = [Dataset.range(3), Dataset.range(3, 40)]
    assert sorted(values(Dataset.sample_from_datasets(finite))) == list(range(40))
    assert len(values(Dataset.sample_from_datasets(finite, None, 0, True))) < 40


def test_random_numbers_repeat_with_a_seed_unless_asked_not_to():
    seeded = Dataset.random(seed=4).take(5)
    assert values(seeded) == values(seeded) and len(set(values(seeded))) == 5
    fresh = Dataset.random(seed=4, rerandomize_each_iteration=True).take(5)
    assert values(fresh) != values(fresh)
