"""Connectionist temporal classification: the loss, and decoding its frames to labels."""

import math
from typing import NamedTuple

import tapeflow as tf
from keras_tapeflow.src.aliases import TensorLike
from keras_tapeflow.src.ops.numpy.transcendental import logaddexp
from keras_tapeflow.src.ops.promotion import as_dtype, operand, precise
from keras_tapeflow.src.ops.shapes import Size, size_of, sizes_of

_NO_LABEL = -1  # What fills a decoded sequence after its end.


def ctc_loss(
    target: TensorLike,
    output: TensorLike,
    target_length: TensorLike,
    output_length: TensorLike,
    mask_index: int = 0,
) -> tf.Tensor:
    return tf.nn.ctc_loss(
        as_dtype(target, tf.int32),
        operand(output, precise),
        as_dtype(target_length, tf.int32),
        as_dtype(output_length, tf.int32),
        logits_time_major=False,
        blank_index=mask_index,
    )


def _decode_greedily(
    logits: tf.Tensor, lengths: tf.Tensor, merge_repeated: bool, blank: Size
) -> tuple[tf.Tensor, tf.Tensor]:
    valid = tf.range(size_of(logits, 1)) < lengths[:, None]
    best = tf.argmax(logits, -1, output_type=tf.int32)
    kept = valid & tf.not_equal(best, blank)
    if merge_repeated:
        kept &= tf.not_equal(best, tf.pad(best, [[0, 0], [1, 0]], constant_values=-1)[:, :-1])
    kept_first = tf.argsort(tf.cast(~kept, tf.int32), stable=True)
    labels = tf.gather(tf.where(kept, best, _NO_LABEL), kept_first, batch_dims=1)
    scores = -tf.reduce_sum(tf.where(valid, tf.reduce_max(logits, -1), 0), 1, keepdims=True)
    return labels[None], scores


class _Beam(NamedTuple):
    """The likeliest prefixes of each example, best first. Unused places have probability 0."""

    labels: tf.Tensor  # [batch, width, frames]
    # The log probabilities of each prefix by alignments that end in a blank, and in its last label.
    after_blank: tf.Tensor
    after_label: tf.Tensor


def _advance(beam: _Beam, frame: tf.Tensor, blank: Size) -> _Beam:
    """Takes in one frame of log probabilities: each prefix either stays, or grows by a label."""
    (batch, width, frames), classes = sizes_of(beam.labels), size_of(frame, 1)
    total = logaddexp(beam.after_blank, beam.after_label)
    length = tf.reduce_sum(tf.cast(beam.labels >= 0, tf.int32), -1)
    at_end = tf.equal(tf.range(frames), length[..., None] - 1)
    last = tf.reduce_max(tf.where(at_end, beam.labels, _NO_LABEL), -1)
    is_last = tf.equal(tf.range(classes), last[..., None])

    # A label counts twice in a row only with a blank between.
    grown = frame[:, None] + tf.where(is_last, beam.after_blank[..., None], total[..., None])
    grown = tf.where(tf.equal(tf.range(classes), blank), -math.inf, grown)
    repeated = beam.after_label + tf.gather(frame, tf.maximum(last, 0), batch_dims=1)

    # A prefix that grows into one already in the beam adds to that, and is no candidate itself.
    shortened = tf.where(at_end, _NO_LABEL, beam.labels)
    is_parent = tf.reduce_all(tf.equal(shortened[:, :, None], beam.labels[:, None]), -1)
    alive = total > -math.inf
    is_parent &= (alive & (length > 0))[:, :, None] & alive[:, None]
    origin = tf.argmax(tf.cast(is_parent, tf.int32), -1, output_type=tf.int32) * classes + last
    origin = tf.where(tf.reduce_any(is_parent, -1), origin, -1)
    grown = tf.reshape(grown, [batch, width * classes])
    inherited = tf.gather(grown, tf.maximum(origin, 0), batch_dims=1)
    stay_label = logaddexp(repeated, tf.where(origin >= 0, inherited, -math.inf))
    merged = tf.reduce_any(tf.equal(origin[..., None], tf.range(width * classes)), 1)
    grown = tf.where(merged, -math.inf, grown)

    stay_blank = total + tf.gather(frame, blank, axis=1)[:, None]
    after_blank = tf.concat(
        [stay_blank, tf.fill(tf.shape(grown), as_dtype(-math.inf, grown.dtype))], 1
    )
    after_label = tf.concat([stay_label, grown], 1)
    chosen = tf.math.top_k(logaddexp(after_blank, after_label), width).indices
    grows = chosen >= width
    parent = tf.where(grows, (chosen - width) // classes, chosen)
    place = tf.where(grows, tf.gather(length, parent, batch_dims=1), -1)
    labels = tf.where(
        tf.equal(tf.range(frames), place[..., None]),
        ((chosen - width) % classes)[..., None],
        tf.gather(beam.labels, parent, batch_dims=1),
    )
    return _Beam(labels, *(tf.gather(p, chosen, batch_dims=1) for p in (after_blank, after_label)))


def _search_beam(
    logits: tf.Tensor, lengths: tf.Tensor, width: int, top_paths: int, blank: Size
) -> tuple[tf.Tensor, tf.Tensor]:
    batch, frames, classes = sizes_of(logits)
    # A frame past the end is a certain blank, which changes no prefix's probability.
    valid = (tf.range(frames) < lengths[:, None])[..., None]
    certain_blank = tf.math.log(tf.one_hot(blank, classes, dtype=logits.dtype))
    log_probabilities = tf.where(valid, tf.nn.log_softmax(logits), certain_blank)
    never = tf.fill([batch, width], as_dtype(-math.inf, logits.dtype))
    only_empty = tf.where(tf.range(width) > 0, never, 0)
    beam = tf.foldl(
        lambda beam, frame: _advance(beam, frame, blank),
        tf.transpose(log_probabilities, [1, 0, 2]),
        _Beam(tf.fill([batch, width, frames], _NO_LABEL), only_empty, never),
    )
    scores = logaddexp(beam.after_blank, beam.after_label)[:, :top_paths]
    labels = tf.where(scores[..., None] > -math.inf, beam.labels[:, :top_paths], _NO_LABEL)
    return tf.transpose(labels, [1, 0, 2]), scores


def ctc_decode(
    inputs: TensorLike,
    sequence_lengths: TensorLike,
    strategy: str = "greedy",
    beam_width: int = 100,
    top_paths: int = 1,
    merge_repeated: bool = True,
    mask_index: int | None = 0,
) -> tuple[tf.Tensor, tf.Tensor]:
    logits, lengths = operand(inputs, precise), as_dtype(sequence_lengths, tf.int32)
    blank = (-1 if mask_index is None else mask_index) % size_of(logits, 2)
    if strategy == "greedy":
        return _decode_greedily(logits, lengths, merge_repeated, blank)
    if strategy == "beam_search":
        return _search_beam(logits, lengths, beam_width, top_paths, blank)
    raise ValueError(f'Invalid strategy {strategy!r}. Expected "greedy" or "beam_search".')
