"""The state of a Keras seed generator, as a random stream.

Transforms treat a stream unlike other variables. Each example of a vectorized map gets draws of its
own, a failed call does not repeat its draws, and `curvature` refuses a loss that is random.
"""

import tapeflow as tf
from tapeflow._src.dispatch.state import StreamBase

# Keras gives this name to the variable of every generator, and has no other mark for it.
STATE_NAME = "seed_generator_state"
_FAR = 1 << 40  # More draws than a call makes.


class SeedState(tf.Variable, StreamBase):
    """Two int64 words: a seed, and the count of its draws."""

    def far_ahead(self, state: tf.Tensor) -> tf.Tensor:
        return state + tf.constant([0, _FAR], tf.int64)

    def split_stream(self, state: tf.Tensor, size: int) -> tf.Tensor:
        return tf.random.split(state, size)

    def advance_stream(self) -> None:
        self.assign_add([0, 1])
