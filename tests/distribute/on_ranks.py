"""Run on every rank by test_distribute.py. Each check compares with one process or with NumPy."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tapeflow as tf
from tapeflow import distribute
from tapeflow._src.runtime import threads
from tapeflow.distribute import world

RANK, SIZE = distribute.rank(), distribute.size()
rng = np.random.default_rng(0)
EACH = rng.normal(size=(SIZE, 2, 3))  # One value for each rank.
INPUTS, TARGETS = rng.normal(size=(7, 3)), rng.normal(size=(7, 2))  # 7 rows split unevenly.
weights = {"w": tf.Variable(rng.normal(size=(3, 2))), "b": tf.Variable(rng.normal(size=2))}


def errors(batch):
    return tf.square(tf.tanh(tf.matmul(batch[0], weights["w"]) + weights["b"]) - batch[1])


def assert_nests_close(actual, expected):
    tf.nest.map_structure(lambda a, b: assert_allclose(a, b, 1e-10, 1e-12), actual, expected)


def check_reductions():
    for op in ("sum", "mean", "max", "min"):
        assert_allclose(distribute.all_reduce(EACH[RANK], op), getattr(np, op)(EACH, 0))
    half, empty = tf.cast(RANK + 1, tf.bfloat16), tf.zeros([0, 2])
    total = distribute.all_reduce({"a": RANK, "b": None, "c": half, "d": 1j * RANK, "e": empty})
    count = sum(range(SIZE))
    assert (int(total["a"]), total["b"], complex(total["d"])) == (count, None, 1j * count)
    assert total["c"].dtype == tf.bfloat16 and float(total["c"]) == count + SIZE
    assert total["e"].shape == (0, 2)
    assert np.isnan(distribute.all_reduce(np.nan if RANK == 0 else 1.0, "max"))


def check_gather_and_broadcast():
    assert_array_equal(distribute.all_gather(EACH[RANK], axis=-1), np.concatenate(EACH, -1))
    assert_array_equal(distribute.broadcast(EACH[RANK], root=SIZE - 1), EACH[-1])

    @tf.function
    def uneven(x):
        return distribute.all_gather(x, sizes=distribute.all_gather(tf.shape(x)[:1]))

    assert_array_equal(uneven(np.full(RANK, RANK)), np.repeat(range(SIZE), range(SIZE)))


def mixed(x):
    """Uses every collective, and depends on the rank."""
    gathered = tf.reduce_sum(tf.sin(distribute.all_gather(x)) * (RANK + 1.0))
    first, top = distribute.broadcast(x * x), distribute.all_reduce(x, "max")
    return gathered + tf.reduce_sum(distribute.all_reduce(tf.cos(x)) * x * first * top)


def mixed_in_numpy(xs):
    """The value of `mixed` on every rank."""
    products = np.cos(xs).sum(0) * xs * xs[0] ** 2 * xs.max(0)
    return np.sin(xs).sum() * np.arange(1, SIZE + 1) + products.sum((1, 2))


def check_derivatives_of_collectives():
    direction, step = np.random.default_rng(1).normal(size=EACH.shape), 1e-4
    ahead, here, behind = (mixed_in_numpy(EACH + s * direction) for s in (step, 0, -step))

    def derivatives(x, v):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as tape, tf.autodiff.ForwardAccumulator(x, v) as accumulator:
                tape.watch(x)
                y = mixed(x)
            slope = tf.reduce_sum(tape.gradient(y, x) * v)
        curve = tf.reduce_sum(outer.gradient(slope, x) * v)
        return y, accumulator.jvp(y), distribute.all_reduce([slope, curve])

    for run in (derivatives, tf.function(derivatives)):
        y, jvp, (slope, curve) = run(tf.constant(EACH[RANK]), tf.constant(direction[RANK]))
        assert_allclose(y, here[RANK])
        assert_allclose(jvp, (ahead - behind)[RANK] / (2 * step), 1e-5)
        assert_allclose(slope, (ahead - behind).sum() / (2 * step), 1e-5)
        assert_allclose(curve, (ahead - 2 * here + behind).sum() / step**2, 1e-4)


def check_vectorized_collectives():
    batch = np.stack([EACH, 2 * EACH])
    expected = [mixed_in_numpy(xs)[RANK] for xs in batch]
    assert_allclose(tf.vectorized_map(mixed, batch[:, RANK]), expected)


def check_map():
    for rows in (7, 1):  # With one row, some shards are empty.
        found = distribute.map(lambda x: (tf.tanh(x), tf.reduce_sum(x)), INPUTS[:rows])
        assert_nests_close(found, (np.tanh(INPUTS[:rows]), INPUTS[:rows].sum(1)))


def check_gradients():
    for rows, reduction in ((7, "sum"), (7, "mean"), (1, "mean")):
        batch = tf.constant(INPUTS[:rows]), tf.constant(TARGETS[:rows])

        def loss(batch, reduction=reduction):
            return getattr(tf, f"reduce_{reduction}")(errors(batch))

        with tf.GradientTape() as tape:
            value = loss(batch)
        expected = value, tape.gradient(value, weights)

        def step(batch, loss=loss, reduction=reduction):
            return distribute.value_and_gradient(loss, weights, batch, reduction)

        signature = [(tf.TensorSpec([None, 3], tf.float64), tf.TensorSpec([None, 2], tf.float64))]
        for run in (step, tf.function(step, signature)):
            assert_nests_close(run(batch), expected)


def check_hessian_vector_product():
    vectors = {"w": tf.constant(INPUTS[:3, :2]), "b": tf.constant(TARGETS[0])}
    with tf.GradientTape() as outer:
        with tf.GradientTape() as tape:
            value = tf.reduce_sum(errors((INPUTS, TARGETS)))
        gradients = tape.gradient(value, weights)
    expected = outer.gradient(gradients, weights, vectors)
    found = distribute.hessian_vector_product(errors, weights, vectors, (INPUTS, TARGETS))
    assert_nests_close(found, expected)


def check_jacobian():
    with tf.GradientTape() as tape:
        y = errors((INPUTS[:5], TARGETS[:5]))[:, :1]
    found = distribute.jacobian(lambda _: errors((INPUTS[:5], TARGETS[:5]))[:, :1], weights)
    assert_nests_close(found, tape.jacobian(y, weights))


def check_disagreement_is_an_error():
    if SIZE == 1:
        return
    with pytest.raises(ValueError, match=r"disagree.*rank 0 .*\[2, 3\].*rank 1 .*\[3, 2\]"):
        distribute.all_reduce(tf.ones([3, 2] if RANK else [2, 3]))
    with pytest.raises(ValueError, match="rank 0 is at broadcast.*rank 1 is at all_reduce"):
        (distribute.all_reduce if RANK else distribute.broadcast)(1.0)
    assert int(distribute.all_reduce(1)) == SIZE


class SmallCounts:
    """A communicator that refuses large messages, as an MPI whose counts are C ints does."""

    def __init__(self, comm, limit):
        self.comm, self.limit = comm, limit

    def __getattr__(self, name):
        def checked(*arguments):
            arrays = [x for x in tf.nest.flatten(arguments) if isinstance(x, np.ndarray)]
            assert all(x.nbytes <= self.limit for x in arrays)
            return getattr(self.comm, name)(*arguments)

        return checked


def check_large_messages_go_in_chunks():
    job = world.current_world()
    if job is None:
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(world, "CHUNK_BYTES", 20)
        patch.setattr(job, "comm", SmallCounts(job.comm, 20))
        check_reductions()
        check_gather_and_broadcast()
        lengths = [7 * rank for rank in range(SIZE)]
        whole = distribute.all_gather(np.full((7 * RANK, 2), RANK), sizes=lengths)
        assert_array_equal(whole[:, 1], np.repeat(range(SIZE), lengths))


def check_a_private_gradient_counts_each_example_and_the_noise_once():
    def step(batch, seed, limit=0.5, **options):
        def loss(_, example):
            return tf.reduce_sum(errors([part[None] for part in example])), example[1]

        source, mask = tf.random.Generator.from_seed(seed), np.arange(7) != 2
        return tf.func.clipped_gradient(
            loss, weights, batch, limit, 1.0, source, 6, has_aux=True, mask=mask, **options
        )

    shared = step((INPUTS, TARGETS), RANK, across_ranks=True, chunk_size=2)
    assert_nests_close(shared, step((INPUTS, TARGETS), 0))
    ((rows, _),) = tf.privacy.PoissonSampler(50, 0.5, 1, seed=RANK, across_ranks=True)
    assert_array_equal(rows, next(iter(tf.privacy.PoissonSampler(50, 0.5, seed=0)))[0])
    if SIZE > 1:
        with pytest.raises(tf.errors.InvalidArgumentError, match="one batch on all ranks"):
            step((INPUTS + RANK, TARGETS), 0, across_ranks=True)
        with pytest.raises(tf.errors.InvalidArgumentError, match="one max_norm"):
            step((INPUTS, TARGETS), 0, 0.5 + RANK, across_ranks=True)


def check_ranks_with_equal_generators_give_a_private_loss_unrelated_draws():
    def loss(w, x):
        return w * x, tf.random.uniform([], dtype=tf.float64)

    source, options = tf.random.Generator.from_seed(0), {"has_aux": True, "across_ranks": True}
    _, draws = tf.func.clipped_gradient(loss, tf.ones([]), tf.ones([6]), 1, 1, source, **options)
    assert len(np.unique(draws)) == 6


def check_cores_are_shared():
    used = int(distribute.all_reduce(threads.available_cores()))
    assert used <= max(SIZE, os.cpu_count())


def check_a_child_of_a_rank_is_alone():
    if RANK == 0:
        code = "import tapeflow as tf; print(tf.distribute.size())"
        assert subprocess.check_output([sys.executable, "-c", code], timeout=60).strip() == b"1"


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
    sys.stdout.write(f"rank {RANK} of {SIZE} passed\n")
