"""Shapes of several tensors, binomial draws, and dropout with other random numbers."""

import numpy as np

from support.op_table import Op, Sample, integers, real, refused
from support.op_table.random import MANY, SEED, moments


def with_draws(tf, op, x, rate, draws):
    return op(x, rate, lambda shape, dtype: tf.cast(draws, dtype)[: shape[0]])


OPS = [
    Op(
        "shape_n",
        lambda xs: [np.int32(x.shape) for x in xs],
        [Sample([integers(2, 3), integers(1)])],
        [refused([real(2)], "bool")],
    ),
    Op(
        "random.stateless_binomial",
        lambda *_: np.float64([4, 2]),
        [Sample([MANY], SEED, 8.0, 0.5)],
        [refused([2], integers(3), 8.0, 0.5), refused([2], SEED, [8.0] * 3, 0.5)],
        through=moments,
        derivatives=0,
    ),
    Op(
        "nn.experimental.stateless_dropout",
        lambda *_: np.float64([2, 4]),
        [Sample(np.full(MANY, 2, np.float32), 0.5, SEED)],
        [refused(real(2), 1.0, SEED, error="ValueError"), refused(real(2), 0.5, integers(3))],
        through=moments,
        derivatives=0,
    ),
    Op(
        "nn.experimental.general_dropout",
        lambda x, rate, draws: np.where(np.array(draws) < rate, 0, x / (1 - rate)),
        [Sample(real(3), 0.25, [0.1, 0.9, 0.3])],
        [refused(integers(2), 0.5, None, error="ValueError")],
        through=with_draws,
    ),
]
