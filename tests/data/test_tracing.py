"""Datasets and iterators inside `tf.function`, and the functions that datasets trace."""

import numpy as np
import pytest

import tapeflow as tf

Dataset = tf.data.Dataset


def values(dataset):
    return [np.asarray(x).tolist() for x in dataset]


def test_a_loop_over_a_dataset_is_traced_once_for_all_datasets_of_a_kind():
    @tf.function
    def total(dataset):
        result = tf.constant(0, tf.int64)
        for batch in dataset:
            result += tf.reduce_sum(batch)
        return result

    sizes = [7, 0, 100]
    assert [int(total(Dataset.range(n).batch(3))) for n in sizes] == [sum(range(n)) for n in sizes]
    assert int(total(Dataset.range(5).map(lambda x: 2 * x).batch(2).prefetch(1))) == 20
    assert total.experimental_get_tracing_count() == 1


def test_a_training_loop_in_a_function_matches_the_eager_one():
    rng = np.random.default_rng(0)
    data = Dataset.from_tensor_slices((rng.normal(size=(10, 2)), rng.normal(size=10))).batch(4)

    def train(weights):
        for step, (x, y) in enumerate(data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((tf.linalg.matvec(x, weights) - y) ** 2)
            weights.assign_sub(0.1 / tf.cast(step + 1, tf.float64) * tape.gradient(loss, weights))
        return loss

    eager, traced = tf.Variable(np.ones(2)), tf.Variable(np.ones(2))
    np.testing.assert_allclose(tf.function(train)(traced), train(eager))
    np.testing.assert_allclose(traced.numpy(), eager.numpy())
    assert not np.allclose(eager.numpy(), 1)


def test_gradients_pass_through_a_loop_over_a_dataset_but_not_through_the_dataset():
    scale, source = tf.Variable(2.0), tf.constant([1.0, 2.0, 3.0])

    def loss():
        total = 0.0
        for x in Dataset.from_tensor_slices(source).map(lambda x: x * scale):
            total += x * scale**2
        for x in Dataset.from_tensors(source):
            total += tf.reduce_sum(x)
        return total

    for function in loss, tf.function(loss):
        with tf.GradientTape() as tape:
            tape.watch(source)
            value = function()
        by_scale, by_source = tape.gradient(value, [scale, source])
        assert (float(value), float(by_scale), by_source) == (54.0, 48.0, None)


def test_break_and_continue_lose_no_element_of_an_iterator():
    @tf.function
    def odd_until(iterator, limit):
        total = tf.constant(0, tf.int64)
        for x in iterator:
            if x % 2 == 0:
                continue
            total += x
            if x >= limit:
                break
        return total

    iterator = iter(Dataset.range(10))
    assert int(odd_until(iterator, 3)) == 1 + 3
    assert int(next(iterator)) == 4
    assert int(odd_until(iterator, 99)) == 5 + 7 + 9


def test_next_in_a_function_serves_any_iterator_and_raises_at_the_end():
    @tf.function
    def step(iterator):
        return next(iterator)["x"] + 1

    dataset = Dataset.from_tensor_slices({"x": [1.0, 2.0]})
    for _ in range(2):
        iterator = iter(dataset)
        assert [float(step(iterator)), float(step(iterator))] == [2.0, 3.0]
        with pytest.raises(tf.errors.OutOfRangeError, match="End of sequence"):
            step(iterator)
    assert step.experimental_get_tracing_count() == 1


def test_specs_stand_for_datasets_and_iterators_in_a_signature():
    rows = {"x": tf.TensorSpec([None], tf.int64)}

    @tf.function(input_signature=[tf.data.DatasetSpec(rows), tf.data.IteratorSpec(rows)])
    def first_sum(dataset, iterator):
        return tf.reduce_sum(next(iter(dataset))["x"]) + tf.reduce_sum(next(iterator)["x"])

    named = Dataset.zip({"x": Dataset.range(1, 9)})
    for size, expected in (2, 3 + 6), (4, 10 + 6):
        assert int(first_sum(named.batch(size, True), iter(named.batch(3)))) == expected
    assert first_sum.experimental_get_tracing_count() == 1
    for function in first_sum, first_sum.get_concrete_function():
        with pytest.raises(TypeError, match="must match DatasetSpec"):
            function(Dataset.zip({"y": Dataset.range(9)}).batch(2), iter(named.batch(3)))


def test_a_read_whose_result_is_unused_still_happens():
    iterator = iter(Dataset.range(9))

    @tf.function
    def drop(count):
        for _ in tf.range(count):
            next(iterator)

    drop(tf.constant(3))
    assert int(next(iterator)) == 3


def test_optionals_and_defaults_find_the_end():
    @tf.function
    def count(iterator):
        total, optional = 0, iterator.get_next_as_optional()
        while optional.has_value():
            total += optional.get_value()
            optional = iterator.get_next_as_optional()
        return total, next(iterator, -1)

    assert values(count(iter(Dataset.from_tensor_slices([1, 2, 4])))) == [7, -1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="no value"):
        iter(Dataset.range(0)).get_next_as_optional().get_value()


def test_a_function_builds_datasets_from_its_tensors():
    @tf.function
    def build(x, size, twice):
        dataset = Dataset.from_tensor_slices(x).map(lambda item: item + size)
        if twice:
            dataset = dataset.repeat(2)
        return dataset.batch(size), len(dataset)

    for size, twice, expected in (2, False, [[3, 4], [5]]), (4, True, [[5, 6, 7, 5], [6, 7]]):
        dataset, length = build(tf.constant([1, 2, 3]), tf.constant(size), tf.constant(twice))
        assert (values(dataset), int(length)) == (expected, sum(map(len, expected)))


def test_built_in_functions_take_datasets():
    @tf.function
    def dot(a, b):
        total = tf.constant(0, tf.int64)
        for x, y in zip(filter(lambda x: x > 0, a), map(lambda y: y * 10, b), strict=False):  # noqa: C417
            total += x * y
        return total

    assert int(dot(Dataset.range(3), Dataset.range(5, 9))) == 1 * 50 + 2 * 60


def test_reduce_and_get_single_element_work_in_a_function():
    def both(n):
        numbers = Dataset.range(n)
        joined = numbers.reduce(tf.zeros([0], tf.int64), lambda s, x: tf.concat([[x], s], 0))
        return joined, numbers.batch(n).get_single_element()

    for function in both, tf.function(both):
        assert values(function(tf.constant(3))) == [[2, 1, 0], [0, 1, 2]]


def test_python_cannot_drain_a_dataset_while_tracing():
    with pytest.raises(TypeError, match="cannot know where a dataset ends"):
        tf.function(lambda dataset: list(dataset))(Dataset.range(3))


def test_a_map_is_traced_once_and_reads_variables_as_they_are():
    traces, offset = [], tf.Variable(0, dtype=tf.int64)
    dataset = Dataset.range(3).map(lambda x: traces.append(x) or x + offset)

    @tf.function
    def first_after_assigning(value):
        offset.assign(value)
        return next(iter(dataset))

    assert values(dataset) == [0, 1, 2]
    assert int(first_after_assigning(tf.constant(10, tf.int64))) == 10
    assert values(dataset) == [10, 11, 12] and len(traces) == 1


def test_a_map_that_assigns_variables_runs_in_order():
    total = tf.Variable(0, dtype=tf.int64)
    sums = Dataset.range(50).map(total.assign_add, num_parallel_calls=4)
    assert values(sums) == np.cumsum(range(50)).tolist()


def test_a_function_that_holds_state_may_wait_for_a_thread_that_uses_it():
    generator = tf.random.Generator.from_seed(0)
    iterator = iter(Dataset.range(4).map(lambda _: generator.normal([])).prefetch(1))
    step = tf.function(lambda: (generator.normal([]), next(iterator), generator.normal([])))
    assert len({float(x) for _ in range(4) for x in step()}) == 12


def test_a_dataset_in_a_graph_is_read_by_the_session():
    with tf.Graph().as_default():
        total = Dataset.range(4).map(lambda x: x * x).reduce(np.int64(0), tf.add)
        with tf.compat.v1.Session() as session:
            assert session.run(total) == 14
