"""`fit`, `evaluate` and `predict`, against gradient descent written in NumPy."""

import numpy as np
import pytest

import tapeflow as tf
from tapeflow import keras

X = np.random.default_rng(0).normal(size=(10, 3)).astype(np.float32)
Y = np.float32(X[:, :1] > 0)
START = np.float32([[0.5], [-0.25], [1.0]])
BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in (0, 4, 8)]


def linear(kind=keras.Sequential, optimizer=None, **options):
    model = kind([keras.Input((3,)), keras.layers.Dense(1, use_bias=False)])
    model.set_weights([START])
    model.compile(optimizer or keras.optimizers.SGD(0.1), "mse", **options)
    return model


def descent(epochs, weight_of_ones=1.0):
    """The kernel at the end, and each epoch's loss."""
    w, losses = START, np.zeros(epochs)
    for epoch in range(epochs):
        for x, y in BATCHES:
            error, weights = x @ w - y, np.where(y, weight_of_ones, 1)
            losses[epoch] += np.sum(weights * error**2) / len(X)
            w = w - 0.1 * 2 * x.T @ (weights * error) / len(x)
    return w, losses


def assert_trains(model, expected, *data, **options):
    history = model.fit(*data, epochs=2, verbose=0, shuffle=False, **options).history
    np.testing.assert_allclose(model.get_weights()[0], expected[0], rtol=1e-4)
    np.testing.assert_allclose(history["loss"], expected[1], rtol=1e-4)
    return history


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)


SOURCES = {
    "arrays": lambda: ([X, Y], {"batch_size": 4}),
    "tensors": lambda: ([tf.constant(X), tf.constant(Y)], {"batch_size": 4}),
    "sparse tensors": lambda: ([tf.sparse.from_dense(X), Y], {"batch_size": 4}),
    "sparse batches": lambda: (
        [((tf.sparse.from_dense(x), y) for x, y in BATCHES * 2)],
        {"steps_per_epoch": 3},
    ),
    "dataset": lambda: ([dataset()], {}),
    "dataset of unknown length": lambda: ([dataset().filter(lambda x, y: True)], {}),
    "endless dataset": lambda: ([dataset().repeat()], {"steps_per_epoch": 3}),
    "generator": lambda: ([(batch for batch in BATCHES * 2)], {"steps_per_epoch": 3}),
}


@pytest.mark.parametrize("source", SOURCES)
def test_fit_reads_any_source(source):
    data, options = SOURCES[source]()
    assert_trains(linear(), descent(2), *data, **options)


@pytest.mark.parametrize("options", [{"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
def test_the_way_of_running_changes_no_result(options):
    model = linear(**options)
    history = assert_trains(model, descent(2), dataset(), validation_data=dataset())
    predicted = X @ descent(2)[0]
    np.testing.assert_allclose(model.predict(X, 4, verbose=0), predicted, atol=1e-5)
    np.testing.assert_allclose(history["val_loss"][1], np.mean((predicted - Y) ** 2), rtol=1e-4)


def test_validation_goes_through_an_evaluate_that_prepares_its_data():
    class Preparing(keras.Sequential):
        def evaluate(self, x, y, _use_cached_eval_dataset=False, **options):
            return super().evaluate(x / 10, y, **options)

    history = (
        linear(Preparing).fit(X, Y, 4, 2, 0, validation_data=(10 * X, Y), shuffle=False).history
    )
    expected = [np.mean((X @ descent(epochs)[0] - Y) ** 2) for epochs in (1, 2)]
    np.testing.assert_allclose(history["val_loss"], expected, rtol=1e-4)


def test_class_weights_apply_to_a_dataset():
    assert_trains(linear(), descent(2, 3.0), dataset(), class_weight={0: 1.0, 1: 3.0})


def test_targets_beside_a_dataset_are_refused():
    with pytest.raises(ValueError, match="`y` should not be passed"):
        linear().fit(dataset(), Y)


def test_a_step_written_for_tensorflow_is_traced_and_converted():
    calls = []

    class Custom(keras.Sequential):
        def train_step(self, data):
            calls.append(tf.executing_eagerly())
            x, y = data
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(tf.square(self(x, training=True) - y))
            if loss > 0:
                gradients = tape.gradient(loss, self.trainable_variables)
            else:
                gradients = [tf.zeros_like(v) for v in self.trainable_variables]
            self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
            self.metrics[0].update_state(loss, sample_weight=tf.shape(x)[0])
            return {metric.name: metric.result() for metric in self.metrics}

    assert_trains(linear(Custom), descent(2), dataset())
    assert len(calls) <= 3 and not any(calls)


@pytest.mark.parametrize("wrap", [tf.function, lambda step: step], ids=["traced", "eager"])
@pytest.mark.parametrize("optimizers", ["keras", "ours"])
def test_a_loop_written_for_tensorflow(wrap, optimizers):
    model, mean = linear(), tf.metrics.Mean()
    optimizer = (keras.optimizers if optimizers == "keras" else tf.optimizers).SGD(0.1)

    @wrap
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.losses.MeanSquaredError()(y, model(x, training=True))
        weights = model.trainable_weights
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        mean(loss, len(x))

    for x, y in dataset():
        step(x, y)
    np.testing.assert_allclose(model.get_weights()[0], descent(1)[0], rtol=1e-4)
    np.testing.assert_allclose(mean.result(), descent(1)[1], rtol=1e-4)


def test_a_keras_optimizer_updates_our_variables_from_sparse_gradients():
    table = tf.Variable([1.0, 2.0, 3.0])
    with tf.GradientTape() as tape:
        total = tf.reduce_sum(tf.gather(table, [0, 0, 2]))
    keras.optimizers.SGD(0.5, 0.9, clipvalue=5).apply_gradients(
        [(tape.gradient(total, table), table)]
    )
    assert table.numpy().tolist() == [0, 2, 2.5]


def test_compile_replaces_a_fresh_optimizer_of_ours():
    assert_trains(linear(optimizer=tf.optimizers.SGD(0.1)), descent(2), dataset())
    made = linear(optimizer=tf.optimizers.AdamW(0.5, 0.25, beta_2=0.75, clipnorm=2.0)).optimizer
    assert type(made) is keras.optimizers.AdamW
    assert (made.learning_rate, made.weight_decay, made.beta_2, made.clipnorm) == (
        0.5,
        0.25,
        0.75,
        2,
    )
    with pytest.raises(ValueError, match="tf.keras.optimizers"):
        linear(optimizer=tf.optimizers.SGD(lambda step: 0.1))


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_mixed_precision_computes_in_half_and_keeps_full_weights(half):
    keras.mixed_precision.set_global_policy(f"mixed_{half}")
    try:
        model = linear(optimizer=keras.optimizers.SGD(0.1))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    if half == "float16":
        model.optimizer.initial_scale = 128.0  # The default overflows, and skips the first steps.
    model.fit(X, Y, 4, verbose=0, shuffle=False)
    assert model(X).dtype == half and model.weights[0].dtype == "float32"
    np.testing.assert_allclose(model.get_weights()[0], descent(1)[0], atol=0.02)


def test_a_float64_model_keeps_its_digits():
    layer = keras.layers.Dense(1, dtype="float64", kernel_initializer="ones")
    assert float(layer(np.float64([[1.0, 1e-12]]))) == 1 + 1e-12


def test_fit_makes_slots_beside_the_weights(device):
    with tf.device(device):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile(keras.optimizers.Adam(), "mse")
    model.fit(np.ones((4, 2)), np.ones((4, 1)), verbose=0)
    assert {v.value.device for v in model.optimizer.variables} == {device}


@pytest.mark.parametrize(
    ("activation", "loss", "label"),
    [
        (tf.nn.softmax, "sparse_categorical_crossentropy", 1),
        (tf.sigmoid, "binary_crossentropy", [0, 1]),
    ],
)
def test_a_saturated_activation_of_ours_keeps_its_gradient(activation, loss, label):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, activation, False)])
    model.set_weights([np.array([[30.0, -30.0]])])
    model.compile(keras.optimizers.SGD(1.0), loss)
    found = model.train_on_batch(np.ones((1, 1)), np.array([label]))
    is_softmax = activation is tf.nn.softmax
    np.testing.assert_allclose(found, 60 if is_softmax else 30)
    np.testing.assert_allclose(model.get_weights()[0][0, 0], 29 if is_softmax else 29.5)


def test_a_model_with_an_op_as_its_activation_is_saved(tmp_path):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, tf.nn.leaky_relu)])
    model.save(path := tmp_path / "model.keras")
    loaded = keras.models.load_model(path, {"leaky_relu": tf.nn.leaky_relu})
    np.testing.assert_array_equal(loaded(-np.eye(2)), model(-np.eye(2)))


@pytest.mark.parametrize("scaled", [False, True])
def test_an_optimizer_of_ours_still_steers_after_compile(scaled):
    model, optimizer = linear(), tf.optimizers.Adam(0.1)

    def step():
        model.compile(
            keras.optimizers.LossScaleOptimizer(optimizer) if scaled else optimizer, "mse"
        )
        model.train_on_batch(X, Y)
        return model.get_weights()[0]

    before = step()
    optimizer.learning_rate = 0.0
    np.testing.assert_array_equal(step(), before)
    assert optimizer.iterations == 2


def test_compile_refuses_an_optimizer_of_ours_that_has_stepped_on_its_own_since():
    model = linear(optimizer=(optimizer := tf.optimizers.Adam(0.1)))
    optimizer.apply_gradients([(tf.ones_like(w), w) for w in model.trainable_variables])
    with pytest.raises(ValueError, match="state of its own"):
        model.compile(optimizer, "mse")


class Refilled(keras.utils.PyDataset):
    """Gives the same two arrays for every batch."""

    x, y = np.zeros((2, 3), np.float32), np.zeros((2, 1), np.float32)

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.x[:], self.y[:] = X[2 * index : 2 * index + 2], Y[2 * index : 2 * index + 2]
        return self.x, self.y


@pytest.mark.parametrize("steps_per_execution", [1, 3])
@pytest.mark.parametrize("source", [lambda data: data, lambda data: (data[i] for i in range(5))])
def test_a_source_may_refill_its_arrays(source, steps_per_execution):
    model = linear(steps_per_execution=steps_per_execution)
    loss = model.evaluate(source(Refilled()), steps=5, verbose=0)
    assert loss == pytest.approx(np.mean((X @ START - Y) ** 2), rel=1e-5)


def test_a_label_out_of_range_is_named():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, "softmax")])
    model.compile("sgd", "sparse_categorical_crossentropy")
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 3\).*class label"):
        model.fit(X, np.arange(10) % 4, verbose=0)


def test_on_epoch_end_also_comes_before_the_first_epoch():
    class Counting(keras.utils.PyDataset):
        ends = 0

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return np.zeros((1, 3)), np.full((1, 1), self.ends)

        def on_epoch_end(self):
            self.ends += 1

    assert linear().fit(Counting(), epochs=3, verbose=0).history["loss"] == [1, 4, 9]


@pytest.mark.parametrize("one_hot", [False, True])
def test_class_weights_for_each_pixel(one_hot):
    labels = np.int32([[[0, 1], [1, 1]], [[0, 0], [2, 1]]])
    model = keras.Sequential([keras.Input((2, 2, 3)), keras.layers.Softmax()])
    model.compile(
        "sgd", "categorical_crossentropy" if one_hot else "sparse_categorical_crossentropy"
    )
    y = np.eye(3)[labels] if one_hot else labels[..., None]
    data = tf.data.Dataset.from_tensors((np.zeros((2, 2, 2, 3), np.float32), y))
    with pytest.warns(UserWarning, match="trainable weights"):
        loss = model.fit(data, class_weight={0: 2, 1: 5}, shuffle=False, verbose=0).history["loss"]
    assert loss == pytest.approx([np.log(3) * (3 * 2 + 4 * 5 + 1) / 8])


def test_a_step_that_overflows_is_skipped():
    start = keras.initializers.Constant(np.float32([[4, 0], [0, 1]]))
    layer = keras.layers.Dense(2, kernel_initializer=start, dtype="mixed_float16")
    model = keras.Sequential([keras.Input((2,)), layer])
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 2.0)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.train_on_batch(np.float32([[30000, 0]]), np.int32([0]))
    assert layer.kernel.numpy().tolist() == [[4, 0], [0, 1]] and optimizer.dynamic_scale == 1
