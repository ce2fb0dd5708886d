"""The bound of `clipped_gradient` as a property: no example moves the sum by more than the limit.

Each trial adds one hostile example to an ordinary batch, at a random place. Its gradient may
cancel, overflow, underflow or be NaN. The ordinary examples are also checked against NumPy.
"""

import ml_dtypes
import numpy as np

import tapeflow as tf

BATCH, WIDTH, WORDS = 5, 64, 300
DTYPES = [np.float32, np.float32, np.float32, np.float64, np.float16, ml_dtypes.bfloat16]


def dense(params, x):
    return x @ params[0] + params[1]


def two_layers(params, x):
    return tf.nn.relu(x @ params[0]) @ params[1]


def convolution(params, x):
    """Each token is a row of an image, so that equal tokens give equal windows."""
    image = tf.reshape(x, [1, -1, 2, WIDTH // 2])
    return tf.reshape(tf.nn.conv2d(image, params[0], 1, "VALID"), [-1, WIDTH])


def embedding(params, x):
    words = tf.cast(x[:, 0] > 0, tf.int32) + 2 * tf.cast(x[:, 1] > 0, tf.int32)
    return tf.gather(params[0], words)


def attention(params, x):
    q, k, v = (x @ w for w in params)
    return tf.nn.softmax(tf.matmul(q, k, transpose_b=True) / 8) @ v


def tied(params, x):
    """The table is both looked up and multiplied, and those two gradients may cancel."""
    (table,) = params
    scores = tf.matmul(embedding(params, x) + x, table, transpose_b=True)
    return scores[:, :WIDTH] * tf.reduce_mean(scores)


def shared(params, x):
    return tf.nn.relu(x @ params[0]) @ params[0]


MODELS = {
    dense: [(WIDTH, WIDTH), (WIDTH,)],
    two_layers: [(WIDTH, WIDTH)] * 2,
    convolution: [(1, 2, WIDTH // 2, WIDTH)],
    embedding: [(WORDS, WIDTH)],
    attention: [(WIDTH, WIDTH)] * 3,
    tied: [(WORDS, WIDTH)],
    shared: [(WIDTH, WIDTH)],
}


def loss_of(model):
    return lambda params, example: tf.reduce_sum(model(params, example[0]) * example[1])


def clipped_sum(model, backend):
    def total(params, batch, limit):
        return tf.func.clipped_gradient(loss_of(model), params, batch, limit, batch_size=1)

    return tf.function(total, autograph=False, backend=backend)


def hostile(rng, x, y, dtype):
    """Spoils the inputs and output weights of one example, and says how."""
    reach = np.log10(float(ml_dtypes.finfo(dtype).max))
    ways = rng.choice(["cancel", "cancel", "large", "scaled", "apart", "not finite"], 2).tolist()
    if "cancel" in ways:
        # The Gram form fails at gaps near the root of eps. What is left must be worth clipping.
        gap = float(ml_dtypes.finfo(dtype).eps) ** rng.uniform(0.3, 1)
        x, y = x[0] + rng.choice([0, gap, gap]) * x, 10 * (y - y.mean(0)) / gap
    if "large" in ways:
        y = y * 10 ** rng.uniform(0, min(reach, 12))
    if "scaled" in ways:
        x, y = (v * 10 ** rng.uniform(-reach, reach) for v in (x, y))
    if "apart" in ways:
        scale = 10 ** rng.uniform(-reach, reach)
        x, y = x * scale, y / scale
    if "not finite" in ways:
        (x, y)[rng.integers(2)][0, 3] = rng.choice([np.inf, -np.inf, np.nan])
    return x, y, ways


def flat(tensors, *leading):
    return np.concatenate([np.asarray(x).astype(float).reshape(*leading, -1) for x in tensors], -1)


def trial(seed, backend=None) -> None:
    rng = np.random.default_rng(seed)
    model, dtype = list(MODELS)[seed % len(MODELS)], DTYPES[rng.integers(len(DTYPES))]
    tokens, limit = rng.choice([1, 2, 4]), 10 ** rng.uniform(-2, 2)
    params = [tf.constant((rng.normal(size=shape) / 8).astype(dtype)) for shape in MODELS[model]]
    x, y = rng.normal(size=(2, BATCH + 1, tokens, WIDTH)) / 2
    place = rng.integers(BATCH + 1)
    with np.errstate(all="ignore"):
        x[place], y[place], ways = hostile(rng, x[place], y[place], dtype)
        x, y = x.astype(dtype), y.astype(dtype)
    title = f"seed {seed}: {model.__name__} in {x.dtype}, {tokens} tokens, {ways}, limit {limit}"

    # An example with no output weights has no gradient, and keeps the shapes the same.
    quiet_x, quiet_y = x.copy(), y.copy()
    quiet_x[place] = quiet_y[place] = 0
    total, bound = clipped_sum(model, backend), tf.constant(limit, tf.float64)
    before, after = (flat(total(params, batch, bound)) for batch in ((quiet_x, quiet_y), (x, y)))
    eps = float(ml_dtypes.finfo(dtype).eps)
    rounding = limit * eps * (64 if x.itemsize > 2 else 4)
    moved = np.linalg.norm(after - before)
    assert moved <= limit + rounding, f"{title}: the sum moved by {moved}"

    # Dropping every hard example would keep the bound too. A large finite one must reach it.
    stored = flat(tf.func.per_example_gradients(loss_of(model), params, (x, y)), BATCH + 1)[place]
    largest = float(ml_dtypes.finfo(dtype).max)
    if (
        x.itemsize > 2
        and 2 * limit < abs(stored).max() < largest**0.5
        and np.ptp(x[place], 0).any()
    ):
        assert moved >= 0.99 * limit, f"{title}: the sum moved by only {moved}"

    found = tf.func.per_example_gradients(loss_of(model), params, (quiet_x, quiet_y))
    gradients = flat(found, BATCH + 1)
    expected = (limit / np.maximum(np.linalg.norm(gradients, axis=1), limit)) @ gradients
    error = np.linalg.norm(before - expected)
    assert error <= rounding, f"{title}: the ordinary examples are off by {error}"
