"""Optimizers on complex variables, against their formulas in NumPy."""

import numpy as np
import pytest

import tapeflow as tf

RATE, LIMIT = 0.05, 0.8
OPTIMIZERS = {
    "sgd": (tf.optimizers.SGD, {}),
    "nesterov": (tf.optimizers.SGD, {"momentum": 0.9, "nesterov": True}),
    "adam": (tf.optimizers.Adam, {"beta_2": 0.5}),
    "amsgrad": (tf.optimizers.AdamW, {"beta_2": 0.5, "amsgrad": True, "weight_decay": 0.1}),
}


def clipped(gradients, how):
    sizes = {
        None: [0, 0],
        "clipvalue": [np.abs(g) for g in gradients],
        "clipnorm": [np.linalg.norm(g) for g in gradients],
        "global_clipnorm": [np.linalg.norm(np.concatenate(gradients))] * 2,
    }
    return [g * LIMIT / np.maximum(n, LIMIT) for g, n in zip(gradients, sizes[how], strict=True)]


def descended(x, gradients, momentum=0, beta_2=None, amsgrad=False, weight_decay=0, **_):
    m = v = peak = 0
    for step, g in enumerate(gradients, 1):
        x = x * (1 - RATE * weight_decay)
        if beta_2 is None:
            m = momentum * m - RATE * g
            x = x + momentum * m - RATE * g
            continue
        m, v = 0.9 * m + 0.1 * g, beta_2 * v + (1 - beta_2) * np.abs(g) ** 2
        peak = np.maximum(peak, v) if amsgrad else v
        x = x - RATE * np.sqrt(1 - beta_2**step) / (1 - 0.9**step) * m / (np.sqrt(peak) + 1e-7)
    return x


@pytest.mark.parametrize("clip", [None, "clipvalue", "clipnorm", "global_clipnorm"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_complex_and_real_variables_follow_the_formulas(name, clip):
    kind, options = OPTIMIZERS[name]
    optimizer = kind(RATE, **options, **({clip: LIMIT} if clip else {}))
    rng = np.random.default_rng(0)
    first, *steps = [
        [(rng.normal(size=(3, 2)) @ [1, 1j]).astype(np.complex64), rng.normal(size=2)]
        for _ in range(5)
    ]
    steps[1][0][0] = 0
    variables = list(map(tf.Variable, first))
    step = tf.function(lambda gs: optimizer.apply_gradients(zip(gs, variables, strict=True)))
    for gradients in steps[:2]:
        optimizer.apply_gradients(zip(gradients, variables, strict=True))
    for gradients in steps[2:]:
        step([tf.IndexedSlices(tf.constant(gradients[0]), tf.range(3), [3]), gradients[1]])
    for i, variable in enumerate(variables):
        expected = descended(first[i], [clipped(gs, clip)[i] for gs in steps], **options)
        np.testing.assert_allclose(variable, expected, 1e-5)
