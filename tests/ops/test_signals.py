"""What the op table cannot say of spectra and of the loss over alignments."""

import numpy as np
import pytest
from support.comparisons import assert_close
from support.op_table import signals

import tapeflow as tf

LOGITS = np.random.default_rng(0).normal(size=(4, 3, 3))


def test_the_inverse_window_undoes_stft_away_from_the_ends():
    x, window_fn = LOGITS.ravel(), tf.signal.inverse_stft_window_fn(4)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.float64), tf.TensorSpec([], tf.int32)])
    def round_trip(x, length):
        spectra = tf.signal.stft(x, length, 4, pad_end=True)
        return tf.signal.inverse_stft(spectra, length, 4, window_fn=window_fn)

    assert_close(round_trip(x, 10).numpy()[6 : len(x)], x[6:])


def test_an_example_that_cannot_be_aligned_is_infinite_and_spoils_no_other():
    arguments, logits = ([2, 0, 1], [2, 0, 2]), LOGITS.copy()
    logits[2:] = np.nan  # These frames are past every length.
    x = tf.constant(logits)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = tf.nn.ctc_loss(signals.LABELS, x, *arguments)
    assert_close(loss, signals.ctc_loss(signals.LABELS, LOGITS, *arguments))
    moved = np.array(tape.gradient(loss, x))
    assert loss[0] == np.inf and np.isfinite(moved).all()
    assert moved.any(-1).sum(0).tolist() == [0, 0, 2]


def test_sparse_labels_are_the_entries_of_each_row():
    labels = tf.SparseTensor([[0, 0], [0, 2], [2, 1]], [0, 1, 1], [3, 3])
    loss = tf.nn.ctc_loss(labels, LOGITS.swapaxes(0, 1), None, [4, 3, 2], False, blank_index=-1)
    assert_close(loss, signals.ctc_loss([[0, 1], [], [1]], LOGITS, [2, 0, 1], [4, 3, 2], -1))


@pytest.mark.parametrize(
    "lengths", [([2, 2, 2], [4, 4, 4]), ([3, 1, 1], [4] * 3), ([1] * 3, [5] * 3)]
)
def test_labels_and_lengths_out_of_range_are_refused(lengths):
    with pytest.raises(tf.errors.InvalidArgumentError, match="must be in"):
        tf.nn.ctc_loss(signals.LABELS, LOGITS, *lengths)
