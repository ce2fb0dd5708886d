"""Layers, optimizers and files of weights."""

import copy
import json
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from safetensors import safe_open
from support import layer_cases as cases
from support.layer_cases import draw

import tapeflow as tf
from tapeflow import layers, optimizers

v1 = tf.compat.v1
RECORDED = json.loads(cases.RECORD.read_text())


def check_against_tensorflow(name, found):
    assert found.keys() == RECORDED[name].keys()
    for key, expected in RECORDED[name].items():
        assert_allclose(found[key], np.float32(expected), 1e-4, 1e-5, err_msg=key, strict=True)


@pytest.mark.parametrize("name", cases.VERSION_1)
def test_version_1_layers_match_tensorflow(name):
    check_against_tensorflow(name, cases.run_version_1(tf, name))


@pytest.mark.parametrize("name", cases.LAYERS)
def test_layers_match_tensorflow(name):
    check_against_tensorflow(name, cases.run_layer(tf, layers, name))


@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["eager", "traced"])
@pytest.mark.parametrize("name", cases.OPTIMIZERS)
def test_optimizers_match_tensorflow(name, wrap):
    check_against_tensorflow(name, cases.run_optimizer(tf, optimizers, name, wrap))


def network(units=2):
    hidden = layers.Dense(3, "tanh")
    return layers.Sequential([hidden, layers.BatchNormalization(), layers.Dense(units)])


class TestBuilding:
    def test_building_again_keeps_the_weights(self):
        model = network()
        model.build([None, 4])
        first = model.get_weights()
        model.build([7, 4])
        model(draw(0, 5, 4))
        assert [w.shape for w in first] == [(4, 3), *[(3,)] * 5, (3, 2), (2,)]
        assert all(map(np.array_equal, first, model.get_weights()))
        assert (len(model.trainable_variables), len(model.non_trainable_variables)) == (6, 2)

    def test_a_size_that_is_unknown_or_changes_is_refused(self):
        layer = layers.Dense(2, name="head")
        with pytest.raises(ValueError, match="head: kernel .* must be known"):
            layer.build([3, None])
        layer.build([3, 4])
        with pytest.raises(ValueError, match=r"head: kernel has shape \(4, 2\)"):
            layer.build([3, 5])

    def test_weights_take_the_dtype_of_the_first_tensor(self):
        assert layers.Dense(1)(tf.ones([1, 2], tf.float64)).dtype == tf.float64
        assert layers.Dense(1)(np.ones([1, 2])).dtype == tf.float32
        model = layers.Sequential([layers.Dense(1)], dtype=tf.float64)
        assert model(tf.ones([1, 2])).dtype == model.variables[0].dtype == tf.float64

    def test_a_subclass_is_built_once(self):
        class Scale(layers.Layer):
            def build(self, input_shape):
                self.factor = tf.Variable(tf.fill(input_shape[1:], 2.0))

            def call(self, inputs):
                return inputs * self.factor

        layer = Scale()
        layer.build((None, 2))
        layer.factor.assign([3, 4])
        assert_array_equal(tf.function(layer)([[1.0, 2.0]], training=True), [[3, 8]])

    @pytest.mark.parametrize(
        ("name", "variance"), [("glorot_uniform", 2 / 300), ("he_normal", 2 / 200)]
    )
    def test_initializers_have_their_variance(self, name, variance):
        tf.random.set_seed(0)
        layer = layers.Dense(100, kernel_initializer=name)
        layer.build([1, 200])
        assert_allclose(layer.kernel.numpy().var(), variance, rtol=0.03)

    def test_an_lstm_starts_orthogonal_and_remembering(self):
        cell = layers.LSTMCell(3)
        cell.build([None, 2])
        kernel = cell.recurrent_kernel.numpy()
        assert_allclose(kernel @ kernel.T, np.eye(3), atol=1e-6)
        assert_array_equal(cell.bias, np.repeat([0, 1, 0, 0], 3))

    @pytest.mark.parametrize(
        ("make", "message"),
        [
            (lambda: layers.Dense(0), "units"),
            (lambda: layers.Dense(1, "rleu"), "rleu"),
            (lambda: layers.Dense(1, kernel_initializer="big")([[1.0]]), "big"),
            (lambda: layers.Conv2D(1, 3, padding="full"), "padding"),
            (lambda: layers.Conv2D(1, 3)(tf.ones([4, 4, 1])), "4 axes"),
            (lambda: layers.MaxPooling2D(data_format="NCHW"), "data_format"),
            (lambda: layers.Dropout(1.0), "rate"),
        ],
    )
    def test_bad_arguments(self, make, message):
        with pytest.raises(ValueError, match=message):
            make()


def test_a_traced_layer_may_branch_on_tensors():
    class Rectified(layers.Layer):
        def call(self, inputs):
            if inputs < 0:
                return 0 * inputs
            return inputs

    model = tf.function(layers.Sequential([Rectified()]))
    assert [model(tf.constant(x)) for x in (-2.0, 3.0)] == [0, 3]


def test_both_data_formats_agree():
    def model(data_format):
        same = {"padding": "same", "data_format": data_format}
        stack = [layers.Conv2D(3, 2, **same), layers.MaxPooling2D(2, 1, **same)]
        return layers.Sequential(
            [*stack, layers.AveragePooling2D(2, **same), layers.Flatten(data_format)]
        )

    x, last, first = draw(0, 2, 3, 4, 2), model("channels_last"), model("channels_first")
    expected = last(x)
    first.build([None, 2, 3, 4])
    first.set_weights(last.get_weights())
    assert_allclose(first(x.transpose(0, 3, 1, 2)), expected, atol=1e-6)


def test_dropout_follows_a_fed_flag():
    with tf.Graph().as_default(), v1.Session():
        training = v1.placeholder(tf.bool, [])
        y = v1.layers.Dropout(0.5, seed=1)(tf.ones([64]), training=training)
        assert set(y.eval({training: False})) == {1}
        assert set(y.eval({training: True})) == {0, 2}


def test_regularizers_constraints_and_reuse():
    with tf.Graph().as_default() as graph, v1.Session() as session:
        x = tf.constant([[1.0, 2.0]])
        options = {"kernel_regularizer": tf.reduce_sum, "kernel_constraint": tf.abs, "name": "fc"}
        y = v1.layers.dense(x, 1, None, False, tf.ones_initializer(), **options)
        again = v1.layers.dense(2 * x, 1, name="fc", reuse=True)
        step = optimizers.SGD(2.0).minimize(y, v1.trainable_variables())
        v1.global_variables_initializer().run()
        step.run()
        assert session.run([again, graph.get_collection("regularization_losses")]) == [14, [4]]


def test_zero_state_is_two_tensors():
    with tf.Graph().as_default(), v1.Session():
        cell = v1.nn.rnn_cell.BasicLSTMCell(2)
        state = cell.zero_state(1, tf.float32)
        assert isinstance(state, v1.nn.rnn_cell.LSTMStateTuple)
        assert tf.gradients(2 * state.c, list(state))[1] is None


def test_dynamic_rnn_serves_any_length_and_runs_eagerly():
    cell, x = v1.nn.rnn_cell.GRUCell(2), draw(0, 2, 3, 4)
    outputs, state = v1.nn.dynamic_rnn(cell, x, dtype=tf.float32)
    outputs = outputs.numpy()
    assert_array_equal(outputs[:, -1], state)
    with tf.Graph().as_default(), v1.Session():
        fed = v1.placeholder(tf.float32, [None, None, 4])
        staged, _ = v1.nn.dynamic_rnn(cell, fed, dtype=tf.float32)
        assert staged.shape.as_list() == [None, None, 2]
        for steps in (3, 1, 0):
            assert_allclose(staged.eval({fed: x[:, :steps]}), outputs[:, :steps], atol=1e-6)


class TestMovingStatistics:
    @pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "traced"])
    def test_one_update_under_any_stack_of_recorders(self, wrap):
        layer, x = layers.BatchNormalization(momentum=0.5), tf.constant(draw(0, 4, 2))
        forward = wrap(lambda x: layer(x, training=True))
        with tf.GradientTape() as outer, tf.autodiff.ForwardAccumulator(x, x) as accumulator:
            with tf.GradientTape() as inner:
                loss = tf.reduce_sum(forward(x) ** 3)
            slope = inner.gradient(loss, layer.gamma)
        assert outer.gradient(accumulator.jvp(slope), layer.gamma) is not None
        assert_allclose(layer.moving_mean, x.numpy().mean(0) / 2, atol=1e-6)
        assert_allclose(layer.moving_variance, (1 + x.numpy().var(0)) / 2, atol=1e-6)

    def test_one_update_for_each_run_of_a_graph(self):
        with tf.Graph().as_default(), v1.Session() as session:
            layer, x = (
                layers.BatchNormalization(momentum=0.5),
                v1.placeholder(tf.float32, [None, 1]),
            )
            y = layer(x, training=True)
            fetches = [y, tf.gradients(y * y, x)]
            v1.global_variables_initializer().run()
            for _ in range(2):
                session.run(fetches, {x: [[3], [5]]})
            assert layer.moving_mean.eval() == 3

    def test_a_frozen_layer_keeps_them(self):
        model, x = network(), draw(0, 5, 4)
        expected = model(x)
        model.trainable = False
        assert_array_equal(model(x, training=True), expected)
        assert not model.trainable_variables


class TestOptimizers:
    @pytest.mark.parametrize("name", cases.OPTIMIZERS)
    def test_rows_count_as_the_dense_gradient(self, name):
        tables = []
        for convert in (lambda g: g, tf.convert_to_tensor):
            layer = layers.Embedding(4, 2, tf.constant_initializer(draw(0, 4, 2)))
            with tf.GradientTape() as tape:
                loss = layer([[3, 1, 3]]) ** 2
            rows = tape.gradient(loss, layer.embeddings)
            assert isinstance(rows, tf.IndexedSlices)
            cases.OPTIMIZERS[name](optimizers).apply_gradients([(convert(rows), layer.embeddings)])
            tables.append(layer.embeddings.numpy())
        assert_allclose(*tables, atol=1e-6)

    def test_a_compiled_step_sees_a_new_rate_or_a_schedule(self):
        x, plain, scheduled = tf.Variable(0.0), optimizers.SGD(1.0), optimizers.SGD(lambda n: 10**n)
        step = tf.function(lambda optimizer: optimizer.minimize(lambda: -x, [x]))
        step(plain)
        plain.learning_rate = 0.5
        for optimizer in (plain, scheduled, scheduled):
            step(optimizer)
        assert x.numpy() == 12.5

    def test_a_bad_gradient_moves_nothing(self):
        a, b, optimizer = tf.Variable(1.0), tf.Variable([1.0, 2.0], name="b"), optimizers.Adam()
        with pytest.raises(ValueError, match="gradient for b:0"):
            optimizer.apply_gradients([(1.0, a), ([1.0], b)])
        with pytest.raises(ValueError, match="no gradient"):
            optimizer.apply_gradients([(None, a)])
        assert (a.numpy(), optimizer.iterations.numpy()) == (1, 0)

    @pytest.mark.parametrize("how", ["checkpoint", "pickle", "copy"])
    def test_training_resumes_where_it_stopped(self, how, tmp_path):
        def step(model, optimizer):
            model.build([None, 4])
            optimizer.minimize(lambda: model(draw(0, 5, 4), True) ** 2, model.trainable_variables)
            return model(draw(1, 2, 4))

        first = network(), optimizers.Adam(0.1)
        step(*first)
        second = copy.deepcopy(first) if how == "copy" else pickle.loads(pickle.dumps(first))
        if how == "checkpoint":
            second = network(), optimizers.Adam(0.5)
            path = tf.train.Checkpoint(state=first).save(tmp_path / "run")
            tf.train.Checkpoint(state=second).restore(path)
        assert_array_equal(step(*second), step(*first))


class TestFiles:
    @pytest.fixture
    def path(self, tmp_path):
        model = network()
        model(draw(0, 5, 4), training=True)
        model.save_weights(tmp_path / "model.safetensors")
        self.expected = model(draw(1, 2, 4))
        return tmp_path / "model.safetensors"

    def test_weights_come_back(self, path):
        model = network()
        model.build([None, 4])
        model.load_weights(path)
        assert_array_equal(model(draw(1, 2, 4)), self.expected)
        with safe_open(path, "numpy") as file:
            assert file.get_tensor("layers/0/kernel").shape == (4, 3)
            assert file.metadata()["tapeflow.version"] == "2"

    def test_a_graph_loads_into_its_session(self, path):
        with tf.Graph().as_default(), v1.Session():
            model = network()
            y = model(draw(1, 2, 4))
            model.load_weights(path)
            assert_allclose(y.eval(), self.expected, atol=1e-6)
            assert_array_equal(model.get_weights()[0], model.layers[0].kernel.eval())

    @pytest.mark.parametrize(
        ("make", "cut", "message"),
        [
            (lambda: network(5), 0, "weight 'layers/2/bias' has shape"),
            (lambda: layers.Sequential(network().layers[:2]), 0, "model lacks.*'layers/2/bias'"),
            (lambda: layers.Sequential([*network().layers, network()]), 0, "lacks.*'layers/3"),
            (network, 4, "cut off in 'layers/2/kernel'"),
        ],
    )
    def test_a_file_that_does_not_fit_changes_nothing(self, path, make, cut, message):
        path.write_bytes(path.read_bytes()[: -cut or None])
        model = make()
        model.build([None, 4])
        before = model.get_weights()
        with pytest.raises(tf.errors.OpError, match=message):
            model.load_weights(path)
        assert all(map(np.array_equal, before, model.get_weights()))
