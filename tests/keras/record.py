"""Writes the files in `files/`. Run it with TensorFlow, and no tapeflow, to record them again.

With the path of a `.keras` file of `mixed_model` as its argument, it prints how far TensorFlow's
predictions for that file are from those in the `.npy` file beside it.
"""

import sys
from pathlib import Path

import numpy as np

FILES = Path(__file__).parent / "files"
# No token repeats, since Adam on TensorFlow would square the parts of its gradient one by one.
TOKENS = np.int32([[1, 2, 3, 0], [4, 5, 0, 0], [6, 7, 8, 9], [10, 0, 11, 0]])
TARGETS = np.float32([[0.5], [-1.0], [2.0], [0.0]])


def mixed_model(keras):
    """Masks, a recurrent layer, statistics and an optimizer's slots, which all have to be saved."""
    model = keras.Sequential(
        [
            keras.Input((4,), dtype="int32"),
            keras.layers.Embedding(12, 3, mask_zero=True),
            keras.layers.GRU(3),
            keras.layers.BatchNormalization(),
            keras.layers.Dense(1),
        ]
    )
    model.compile(keras.optimizers.Adam(0.05), "mse")
    return model


def record(tf):
    tf.keras.utils.set_random_seed(0)
    model = mixed_model(tf.keras)
    model.train_on_batch(TOKENS, TARGETS)
    model.save(FILES / "mixed.keras")
    tf.train.Checkpoint(model=model).write(str(FILES / "mixed"))
    before = model.predict_on_batch(TOKENS)
    loss = model.train_on_batch(TOKENS, TARGETS)
    np.savez(FILES / "mixed.npz", before=before, loss=loss, after=model.predict_on_batch(TOKENS))


if __name__ == "__main__":
    import tensorflow

    if len(sys.argv) > 1:
        path = Path(sys.argv[1])
        found = tensorflow.keras.models.load_model(path).predict_on_batch(TOKENS)
        print(np.abs(found - np.load(path.with_suffix(".npy"))).max())
    else:
        record(tensorflow)
