"""An optimizer's slots stay with their variables, in whatever order those are first used."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tapeflow as tf

Checkpoint = tf.train.Checkpoint
FIXTURES = Path(__file__).parent / "fixtures"
pytestmark = pytest.mark.filterwarnings("error")


def start(sizes=(1, 1)):
    model = tf.Module()
    model.heads = [tf.Variable(tf.ones([size])) for size in sizes]
    return Checkpoint(model=model, optimizer=tf.optimizers.Adam(0.1))


def train(run, order):
    for i in order:
        head = run.model.heads[i]
        run.optimizer.apply_gradients([(head * [1.0, -100.0][i], head)])
    return np.concatenate(run.model.heads).tolist()


def trained(order=(0, 1, 0), sizes=(1, 1)):
    run = start(sizes)
    train(run, order)
    return run


@pytest.mark.parametrize("before", [[], [1], [1, 0]], ids=str)
@pytest.mark.parametrize("order", [[0, 1, 0], [0]], ids=str)
def test_slots_go_to_their_own_variables(tmp_path, order, before):
    whole, resumed = trained(order), trained(before)
    resumed.restore(whole.save(tmp_path / "a")).assert_nontrivial_match()
    assert train(resumed, [1, 0, 1]) == train(whole, [1, 0, 1])


@pytest.mark.parametrize("late", ["model", "optimizer", "heads", "inserted heads"])
def test_slots_find_what_is_attached_later(tmp_path, late):
    whole, resumed = trained(), start()
    holder, name = (resumed.model, "heads") if "heads" in late else (resumed, late)
    value = vars(holder).pop(name)
    status = resumed.read(whole.write(tmp_path / "a"))
    if late == "inserted heads":
        holder.heads = []
        for head in reversed(value):
            holder.heads.insert(0, head)
    else:
        setattr(holder, name, value)
    assert tf.function(lambda: resumed.optimizer.build(resumed.model.heads[::-1]))() is None
    assert train(resumed, [1, 0]) == train(whole, [1, 0])
    status.assert_consumed()


def test_a_model_that_is_attached_later_corrects_a_guess(tmp_path):
    whole, resumed = trained(), start()
    resumed.optimizer.build(resumed.model.heads[::-1])
    checkpoint = Checkpoint(optimizer=resumed.optimizer)
    with pytest.warns(RuntimeWarning, match="order of first use"):
        checkpoint.read(whole.write(tmp_path / "a"))
    checkpoint.model = resumed.model
    assert train(resumed, [1, 0]) == train(whole, [1, 0])


def test_weights_and_slots_that_a_trace_makes_are_restored(tmp_path):
    def traced_run():
        model = tf.layers.Sequential([tf.layers.Dense(2, "tanh"), tf.layers.Dense(2)])
        return Checkpoint(model=model, optimizer=tf.optimizers.Adam(0.1))

    def losses(run, order):
        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(run.model(tf.ones([1, 2])) ** 2)
            run.optimizer.minimize(loss, run.model.variables[::order], tape)
            return loss

        return [float(step()) for _ in range(3)]

    whole, resumed = traced_run(), traced_run()
    losses(whole, 1)
    status = resumed.restore(whole.save(tmp_path / "a"))
    np.testing.assert_allclose(losses(resumed, -1), losses(whole, 1), 1e-5)
    status.assert_consumed()


def test_slots_that_were_not_used_since_are_saved_again(tmp_path):
    whole, second, third = trained(), start(), start()
    second.restore(whole.save(tmp_path / "a"))
    third.restore(second.save(tmp_path / "b"))
    assert train(third, [1, 0]) == train(whole, [1, 0])


def test_an_optimizer_may_be_the_root(tmp_path):
    whole, resumed = trained(), start()
    path = Checkpoint(whole.optimizer, model=whole.model).write(tmp_path / "a")
    Checkpoint(resumed.optimizer, model=resumed.model).read(path).assert_consumed()
    assert train(resumed, [1, 0]) == train(whole, [1, 0])


def test_the_parts_of_one_file_may_be_restored_apart(tmp_path):
    whole, resumed = trained(), start()
    path = whole.write(tmp_path / "a")
    Checkpoint(optimizer=resumed.optimizer).read(path)
    Checkpoint(model=resumed.model).read(path)
    assert train(resumed, [1, 0]) == train(whole, [1, 0])


def test_slots_that_are_saved_without_their_variables_are_guessed_aloud(tmp_path):
    whole, resumed = trained(), start()
    for name in ("model", "optimizer"):
        path = Checkpoint(getattr(whole, name)).write(tmp_path / name)
        Checkpoint(getattr(resumed, name)).read(path)
    with pytest.warns(RuntimeWarning, match="order of first use"):
        assert train(resumed, [0, 1]) == train(whole, [0, 1])


def test_slots_that_do_not_fit_change_nothing(tmp_path):
    class Wide(tf.optimizers.Adam):
        def _slot(self, variable, name):
            return tf.Variable(tf.zeros([5]))

    resumed = start()
    resumed.optimizer = Wide()
    with pytest.raises(ValueError, match="slots"):
        resumed.restore(trained().save(tmp_path / "a"))
    assert train(resumed, []) == [1, 1] and not resumed.optimizer.slots
    assert int(resumed.optimizer.iterations) == int(resumed.save_counter) == 0


@pytest.mark.parametrize(("name", "sizes"), [("slots-v2", (1, 1)), ("unlike-slots-v1", (1, 2))])
def test_stored_slots_that_can_be_told_apart(name, sizes):
    resumed = start(sizes)
    status = resumed.read(FIXTURES / name)
    expected = train(trained(sizes=sizes), [1, 0])
    np.testing.assert_allclose(train(resumed, [1, 0]), expected, 1e-6)
    status.assert_consumed()


def test_like_slots_of_version_1_go_in_order_with_a_warning():
    resumed = start()
    resumed.read(FIXTURES / "slots-v1")
    with pytest.warns(RuntimeWarning, match="order of first use"):
        np.testing.assert_allclose(train(resumed, [0, 1]), train(trained(), [0, 1]), 1e-6)


def test_a_file_of_weights_ties_slots_too(tmp_path):
    whole, resumed = trained(), trained([1, 0])
    tf.models.save_weights(whole, tmp_path / "a")
    tf.models.load_weights(resumed, tmp_path / "a")
    assert train(resumed, [1, 0]) == train(whole, [1, 0])
    tf.models.save_weights(trained([0]), tmp_path / "a")
    with pytest.raises(tf.errors.NotFoundError, match="slots"):
        tf.models.load_weights(trained([1]), tmp_path / "a")


def test_threads_that_share_an_optimizer_lose_no_step():
    def run(map_steps):
        x, optimizer = tf.Variable(tf.zeros([50_000])), tf.optimizers.SGD(0.5, momentum=0.5)
        list(map_steps(lambda _: optimizer.apply_gradients([(tf.ones_like(x), x)]), range(100)))
        return float(x[0]), int(optimizer.iterations), len(optimizer.slots)

    with ThreadPoolExecutor(4) as pool:
        assert run(pool.map) == run(map)


CLONES = pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])


@CLONES
def test_a_copy_keeps_slots_with_their_variables(clone):
    whole = trained()
    assert train(clone(whole), [1, 0]) == train(whole, [1, 0])


@CLONES
def test_an_optimizer_that_is_copied_apart_from_its_model_says_so(clone):
    run = trained()
    run.optimizer = clone(run.optimizer)
    with pytest.warns(RuntimeWarning, match="is a copy"):
        train(run, [0])


@CLONES
def test_a_copied_layer_lists_its_weights_in_the_same_order(clone):
    model = tf.layers.Sequential([tf.layers.Dense(2), tf.layers.Dense(2)])
    model.build([None, 2])
    optimizer = tf.optimizers.Adam()
    optimizer.build(model.variables[::-1])
    _, twin = clone(clone((optimizer, model)))
    for ours, theirs in zip(twin.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_adam_moves_a_16_bit_variable_as_it_does_a_wider_one(dtype):
    x, optimizer = tf.Variable(tf.zeros([3], dtype)), tf.optimizers.Adam(0.125, epsilon=1e-12)
    for _ in range(4):
        optimizer.apply_gradients([(tf.constant([1e-4, -1, 1000], dtype), x)])
    assert tf.cast(x, tf.float32).numpy().tolist() == [-0.5, 0.5, -0.5]


def test_the_float16_moments_of_the_first_release_are_widened():
    x, optimizer = tf.Variable(tf.zeros([2], tf.float16)), tf.optimizers.Adam()
    optimizer.build([x])
    path = Path(__file__).parent / "fixtures" / "adam_float16"
    tf.train.Checkpoint(x=x, optimizer=optimizer).read(str(path)).assert_consumed()
    np.testing.assert_allclose(optimizer.slots[0]["m"], np.float32([0.1, 0.2]), 1e-3, strict=True)
