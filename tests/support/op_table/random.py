"""Samplers. Each entry compares the mean and variance of many draws with their closed forms."""

import numpy as np

from support.op_table import INVALID, Op, Sample, integers, real, refused
from support.op_table.arithmetic import RAGGED

MANY = 4000
SEED = integers(2, high=1000)
LOGITS = np.log([[0.25, 1e-30, 0.5, 1e-30, 0.25]]).tolist()
BAD_SEEDS = [integers(3), real(2)]


def moments(tf, op, *args, **kwargs):
    """The parameters below make both of them integers, many standard errors from a rounding."""
    draws = tf.cast(op(*args, **kwargs), tf.float64)
    return tf.round(tf.stack([tf.reduce_mean(draws), tf.math.reduce_variance(draws)]))


def sampler(name, args, parameters, mean, variance, bad):
    """The entries of a sampler and of its stateless form."""
    shared = {"through": moments, "derivatives": 0}

    def reference(*_, **__):
        return np.float64([mean, variance])

    return [
        Op(f"random.{name}", reference, [Sample(*args, **parameters, seed=1)], bad, **shared),
        Op(
            f"random.stateless_{name}",
            reference,
            [Sample(*args, **parameters, seed=SEED)],
            [(Sample(*args, **parameters, seed=seed), INVALID) for seed in BAD_SEEDS],
            **shared,
        ),
    ]


def distinct_seeds(tf, op, seed, *args):
    rows = tf.concat([tf.reshape(op(seed, *args), [-1, 2]), seed[None]], 0)
    return tf.reduce_all(tf.equal(rows[:, None], rows), -1)


NEGATIVE_SIZE = (Sample([-1]), INVALID)
TRUNCATED_STDDEV = 0.87962566

OPS = [
    *sampler(
        "uniform",
        [[MANY]],
        {"minval": -1, "maxval": 5},
        2,
        3,
        [
            NEGATIVE_SIZE,
            (Sample([2], dtype="int32"), "ValueError"),
            (Sample([2], 3, 3, "int32"), INVALID),
        ],
    ),
    *sampler(
        "normal",
        [[MANY]],
        {"mean": 3, "stddev": 2},
        3,
        4,
        [NEGATIVE_SIZE, (Sample([2], dtype="int32"), "TypeError")],
    ),
    *sampler(
        "truncated_normal",
        [[MANY]],
        {"mean": 1, "stddev": 2 / TRUNCATED_STDDEV},
        1,
        4,
        [NEGATIVE_SIZE, refused([2], dtype="int32", error="TypeError")],
    ),
    *sampler(
        "gamma",
        [[MANY]],
        {"alpha": 8.0, "beta": 2.0},
        4,
        2,
        [refused([-1], 1.0), refused([2], [1.0] * 2, [1.0] * 3)],
    ),
    *sampler("poisson", [[MANY]], {"lam": 3.0}, 3, 3, [refused([-1], 1.0)]),
    *sampler(
        "categorical",
        [LOGITS, MANY],
        {},
        2,
        2,
        [(Sample(real(2), 1), INVALID), (Sample(real(1, 0), 1), INVALID)],
    ),
    Op(
        "random.shuffle",
        lambda x: np.sort(x, 0),
        [Sample(real(5, 2))],
        RAGGED,
        through=lambda tf, op, x: tf.sort(op(x), 0),
    ),
    Op(
        "random.split",
        lambda _, n: np.eye(n + 1, dtype=bool),
        [Sample(SEED, 3)],
        [refused(integers(3)), refused(SEED, -1)],
        through=distinct_seeds,
    ),
    Op(
        "random.fold_in",
        lambda *_: np.eye(2, dtype=bool),
        [Sample(SEED, integers())],
        [*(refused(seed, 1) for seed in BAD_SEEDS), refused(SEED, integers(2))],
        through=distinct_seeds,
    ),
]
