"""Frames, windows, short-time spectra, and the loss over alignments."""

import itertools

import numpy as np
from scipy import special

from support.op_table import Op, Sample, integers, real, refused

VALUE = "ValueError"


def frame(x, length, step, pad_end=False, pad_value=0):
    starts = range(0, len(x) if pad_end else len(x) - length + 1, step)
    padded = np.append(x, np.full(length, pad_value, x.dtype))
    return np.array([padded[i : i + length] for i in starts], x.dtype).reshape(-1, length)


def overlap_and_add(frames, step):
    count, length = frames.shape
    total = np.zeros((count - 1) * step + length, frames.dtype)
    for i, row in enumerate(frames):
        total[i * step : i * step + length] += row
    return total


def periodic(window):
    return lambda n, periodic, dtype: window(n + 1)[:-1] if periodic and n % 2 == 0 else window(n)


def ctc_loss(labels, logits, label_length, logit_length, blank_index=0):
    """Sums over every path."""
    probs, classes = special.softmax(logits, -1), logits.shape[-1]
    totals = np.zeros(len(labels), logits.dtype)
    for i, frames in enumerate(logit_length):
        for path in itertools.product(range(classes), repeat=frames):
            spelled = [c for c, _ in itertools.groupby(path) if c != blank_index % classes]
            if spelled == list(labels[i][: label_length[i]]):
                totals[i] += np.prod([probs[t, i, c] for t, c in enumerate(path)])
    with np.errstate(divide="ignore"):
        return -np.log(totals)


def with_dtype(tf, op, *args):
    """TensorFlow's windows take only its own dtypes."""
    return op(*args[:-1], tf.as_dtype(args[-1]))


HANN = np.hanning(7)[:-1]
LABELS, LOGITS = [[1, 1], [2, 1], [2, 9]], real(4, 3, 3)
WINDOWS = [Sample(6, True, "float64"), Sample(5, True, "float64"), Sample(4, False, "float64")]

OPS = [
    Op(
        "signal.frame",
        frame,
        [Sample(real(9), 4, 2), Sample(integers(9), 4, 3, True, 7), Sample(integers(2), 9, 2)],
        [refused(real(9), [4], 2, error=VALUE), refused(real(), 1, 1, error=VALUE)],
    ),
    Op(
        "signal.overlap_and_add",
        overlap_and_add,
        [Sample(real(3, 5), 2), Sample(integers(3, 2), 3)],
        [refused(real(9), 2, error=VALUE)],
    ),
    Op(
        "signal.hann_window",
        periodic(np.hanning),
        WINDOWS,
        [refused(-1)],
        through=with_dtype,
    ),
    Op(
        "signal.hamming_window",
        periodic(np.hamming),
        WINDOWS[:1],
        [refused(-1)],
        through=with_dtype,
    ),
    Op(
        "signal.kaiser_window",
        lambda n, beta, _: np.kaiser(n, beta),
        [Sample(6, real(low=2, high=5), "float64")],
        [refused(-1)],
        any_precision=False,
        derivatives=1,
        through=with_dtype,
    ),
    Op(
        "signal.stft",
        lambda x, length, step: np.fft.rfft(frame(x, length, step) * HANN, 8),
        [Sample(real(12), 6, 2)],
        [refused(real(12), 0, 2, error=VALUE)],
    ),
    Op(
        "signal.inverse_stft",
        lambda x, length, step: overlap_and_add(np.fft.irfft(x, 8)[:, :length] * HANN, step),
        [Sample(real(4, 5, dtype="complex128"), 6, 2)],
        [refused(real(5, dtype="complex128"), 6, 2, error=VALUE)],
    ),
    Op(
        "nn.ctc_loss",
        ctc_loss,
        [Sample(LABELS, LOGITS, [2, 2, 1], [4, 3, 2])],
        [
            refused(LABELS, real(4, 3), [2, 2, 1], [4, 4, 4], error=VALUE),
            refused(LABELS, LOGITS, [2, 2, 1], [4, 4, 4], blank_index=3, error=VALUE),
        ],
    ),
]
