"""A Keras convnet, trained on a tf.data pipeline, saved, loaded and differentiated per example."""

import os
import tempfile

import numpy as np


def run(tf):
    keras, rng = tf.keras, np.random.default_rng(0)
    images = rng.integers(256, size=(40, 12, 12, 3)).astype(np.uint8)
    labels = rng.integers(3, size=40).astype(np.int32)

    def prepare(image, label):
        return tf.image.resize(tf.image.convert_image_dtype(image, tf.float32), [8, 8]), label

    data = tf.data.Dataset.from_tensor_slices((images, labels))
    data = (
        data.map(prepare, num_parallel_calls=tf.data.AUTOTUNE)
        .cache()
        .batch(16)
        .prefetch(tf.data.AUTOTUNE)
    )

    model = keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            keras.layers.Conv2D(4, 3, padding="same", use_bias=False),
            keras.layers.BatchNormalization(),
            keras.layers.Activation("gelu"),
            keras.layers.AveragePooling2D(2),
            keras.layers.Flatten(),
            keras.layers.Dense(
                3, activation="softmax", kernel_regularizer=keras.regularizers.L2(1e-3)
            ),
        ]
    )
    for v in model.trainable_variables:
        v.assign(0.3 * rng.normal(size=v.shape))
    model.compile(
        keras.optimizers.SGD(0.05, momentum=0.9),
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
    )
    history = model.fit(data, epochs=3, verbose=0, shuffle=False).history

    with tempfile.TemporaryDirectory() as folder:
        model.save(os.path.join(folder, "model.keras"))
        model = keras.models.load_model(os.path.join(folder, "model.keras"))

    @tf.function
    def norms(batch):
        def one(example):
            with tf.GradientTape() as tape:
                loss = keras.losses.sparse_categorical_crossentropy(
                    example[1][None], model(example[0][None])
                )
            return tf.linalg.global_norm(tape.gradient(loss, model.trainable_variables))

        return tf.vectorized_map(one, batch)

    return {
        "loss": np.float32(history["loss"]),
        "predictions": model.predict(data, verbose=0),
        "norms": np.concatenate([norms(batch) for batch in data]),
    }
