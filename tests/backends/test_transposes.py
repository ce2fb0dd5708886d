"""Large transposing copies, whose squares end anywhere."""

import numpy as np
import pytest

import tapeflow as tf


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.complex64])
def test_transposes_match_numpy_at_every_edge(dtype):
    for shape in [(257, 259), (320, 256), (1023, 301), (17, 4099), (4099, 18)]:
        x = np.arange(np.prod(shape)).astype(dtype).reshape(shape)
        np.testing.assert_array_equal(tf.transpose(x), x.T)


def test_a_transposed_view_is_written_into_part_of_a_result():
    def moved(library, x):
        turned = library.transpose(x[1:, ::-1, 3:], [2, 0, 1])
        return (tf.concat if library is tf else np.concatenate)([turned, turned[:, :, :5]], 2)

    x = np.arange(6 * 131 * 78, dtype=np.float32).reshape(6, 131, 78)
    got = tf.function(lambda x: moved(tf, x), autograph=False)(x)
    np.testing.assert_array_equal(got, moved(np, x))
