"""Today's work in the field: transformers and scientific models."""

import numpy as np
from workloads import Data, _compiled, mlp, workload

HEAD = 64


# A language model with GPT-2's layout: tied embeddings, pre-norm blocks, causal attention.


def language_model(d, vocabulary, positions, width, layers):
    def norm():
        return [d.normal(width, scale=0.1) + 1.0, d.normal(width, scale=0.1)]

    params = [
        d.normal(vocabulary, width, scale=0.05),
        d.normal(positions, width, scale=0.02),
        *norm(),
    ]
    for _ in range(layers):
        params += (
            norm()
            + d.dense(width, 3 * width)
            + d.dense(width, width)
            + norm()
            + d.dense(width, 4 * width, width)
        )
    return params


def next_token_loss(c, p, tokens, labels, positions):
    """Summed over [batch, tokens]. Sizes come from the data, so one trace serves every length."""
    x = c.take(p[0], tokens) + c.take(p[1], positions)
    batch, width = tokens.shape[0], p[0].shape[1]
    for start in range(4, len(p), 12):
        w = p[start : start + 12]
        parts = c.split(c.layer_norm(x, w[0], w[1]) @ w[2] + w[3], 3)
        q, k, v = (
            c.transpose(c.reshape(part, [batch, -1, width // HEAD, HEAD]), (0, 2, 1, 3))
            for part in parts
        )
        x = (
            x
            + c.reshape(c.transpose(c.attention(q, k, v), (0, 2, 1, 3)), [batch, -1, width]) @ w[4]
            + w[5]
        )
        x = x + c.gelu(c.layer_norm(x, w[6], w[7]) @ w[8] + w[9]) @ w[10] + w[11]
    return c.cross_entropy(c.layer_norm(x, p[2], p[3]) @ c.transpose(p[0], (1, 0)), labels)


def _text(d, vocabulary, batch, length):
    return (
        d.integers(vocabulary, batch, length),
        d.integers(vocabulary, batch, length),
        d.c.array(np.arange(length, dtype=np.int32)),
    )


def _gpt(c, batch, length):
    d = Data(c)
    return d, language_model(d, 16384, 512, 512, 4), _text(d, 16384, batch, length)


@workload("field")
def gpt_grad(c, n):
    _, params, data = _gpt(c, 4, n(128))
    return _compiled(
        c, lambda p, *data: c.grad(lambda p: next_token_loss(c, p, *data))(p), params, *data
    )


@workload("field")
def gpt_hvp(c, n):
    c.first_order = False
    d, params, data = _gpt(c, 2, n(128))
    vector = [d.normal(*p.shape, scale=0.01) for p in params]
    return _compiled(
        c,
        lambda p, v, *data: c.jvp(c.grad(lambda p: next_token_loss(c, p, *data)), p, v),
        params,
        vector,
        *data,
    )


@workload("field")
def gpt_clipped_grad(c, n):
    """One DP-SGD step as users write it. The tied embedding is both looked up and multiplied."""
    c.first_order = False

    def f(p, tokens, labels, positions):
        def one(tokens, labels):
            return c.grad(lambda p: next_token_loss(c, p, tokens[None], labels[None], positions))(p)

        grads = c.vmap(one, tokens, labels)
        squares = sum(c.sum(g * g, tuple(range(1, len(g.shape)))) for g in grads)
        scale = c.rsqrt(c.relu(squares - 1.0) + 1.0)
        return [c.sum(g * c.reshape(scale, [-1] + [1] * (len(g.shape) - 1)), (0,)) for g in grads]

    _, params, data = _gpt(c, 8, n(64))
    return _compiled(c, f, params, *data)


@workload("field")
def long_attention_grad(c, n):
    """The scores take 8 x 2048 x 2048 floats if they are stored."""
    d = Data(c)
    qkv = [d.normal(1, 8, n(2048), HEAD) for _ in range(3)]
    return _compiled(c, c.grad(lambda p: c.sum(c.tanh(c.attention(*p)))), qkv)


@workload("field")
def one_token_forward(c, n):
    """Products with one row, as in decoding: reading the weights is the limit."""
    d = Data(c)
    params = language_model(d, n(32768), 8, 768, 4)
    return _compiled(
        c, lambda p, *data: next_token_loss(c, p, *data), params, *_text(d, 1000, 1, 1)
    )


@workload("field")
def adam_step(c, n):
    def f(p, g, m, v):
        m = [0.9 * m + 0.1 * g for m, g in zip(m, g, strict=False)]
        v = [0.999 * v + 0.001 * g * g for v, g in zip(v, g, strict=False)]
        return [p - 0.001 * m * c.rsqrt(v + 1e-8) for p, m, v in zip(p, m, v, strict=False)], m, v

    d = Data(c)
    p, g, m, v = (language_model(d, n(4096), 128, 256, 6) for _ in range(4))
    return _compiled(c, f, p, g, m, [x * x for x in v])


# Convolutions that ResNet-50 lacks.


@workload("field")
def mobile_blocks_grad(c, n):
    """Inverted residual blocks: widen, filter each channel alone, narrow."""

    def loss(p, x):
        for widen, filters, narrow in zip(p[::3], p[1::3], p[2::3], strict=False):
            y = c.depthwise(c.relu(x @ widen), filters)
            x = x + y * c.sigmoid(y) @ narrow
        return c.sum(x * x)

    d = Data(c)
    params = [
        w
        for size in (3, 5, 3)
        for w in (d.weight(24, 144), d.weight(size, size, 144), d.weight(144, 24, gain=0.5))
    ]
    return _compiled(
        c, lambda p, x: c.grad(lambda p: loss(p, x))(p), params, d.normal(n(8), 56, 56, 24)
    )


# Scientific models.


@workload("field")
def fourier_operator_grad(c, n):
    """Layers that mix channels in frequency space: FFTs and complex products."""

    def loss(p, x):
        for real, imaginary, mix in zip(p[::3], p[1::3], p[2::3], strict=False):
            waves = c.einsum("bif,iof->bof", c.rfft(x), c.complex(real, imaginary))
            x = c.gelu(c.irfft(waves) + c.einsum("bit,io->bot", x, mix))
        return c.sum(x * x)

    d = Data(c)
    params = [
        w
        for _ in range(4)
        for w in (
            d.normal(32, 32, 129, scale=0.1),
            d.normal(32, 32, 129, scale=0.1),
            d.weight(32, 32),
        )
    ]
    return _compiled(
        c, lambda p, x: c.grad(lambda p: loss(p, x))(p), params, d.normal(n(32), 32, 256)
    )


@workload("field")
def gaussian_process_grad(c, n):
    def loss(p, x, y, identity):
        z = x * p[0]
        squares = c.sum(z * z, (1,))
        kernel = c.exp(z @ c.transpose(z, (1, 0)) - 0.5 * squares[:, None] - 0.5 * squares[None])
        lower = c.cholesky(kernel + identity * p[1] ** 2)
        return 0.5 * c.sum(c.solve_lower(lower, y) ** 2) + c.sum(c.log(c.diagonal(lower)))

    d, size = Data(c), n(1024)
    params = [d.normal(8, scale=0.05) + 0.5, d.normal(1, scale=0.01) + 0.7]
    data = d.normal(size, 8), d.normal(size, 1), c.array(np.eye(size, dtype=np.float32))
    return _compiled(c, lambda p, *data: c.grad(lambda p: loss(p, *data))(p), params, *data)


@workload("field")
def force_matching_grad(c, n):
    """A graph network whose loss is on its own gradient, as interatomic potentials are trained."""

    def energy(p, places, features, senders, receivers):
        offsets = c.take(places, senders) - c.take(places, receivers)
        basis = c.sin(c.sum(offsets * offsets, (1,))[:, None] * p[0])
        for filters, update in zip(p[1::2], p[2::2], strict=False):
            messages = c.take(features, senders) * (basis @ filters)
            features = features + c.tanh(c.segment_sum(messages, receivers, atoms) @ update)
        return c.sum(features * features)

    def loss(p, places, *graph):
        return c.sum(c.grad(lambda x: energy(p, x[0], *graph))([places])[0] ** 2)

    d, atoms = Data(c), n(1000)
    params = [d.normal(16, scale=0.1)] + [
        w for _ in range(3) for w in (d.weight(16, 64, gain=0.05), d.weight(64, 64, gain=0.5))
    ]
    data = (
        d.normal(atoms, 3),
        d.normal(atoms, 64),
        d.integers(atoms, 20 * atoms),
        d.integers(atoms, 20 * atoms),
    )
    return _compiled(c, lambda p, *data: c.grad(lambda p: loss(p, *data))(p), params, *data)


@workload("field")
def fourth_derivative_grad(c, n):
    """A physics-informed loss on the beam equation, by nested forward mode."""

    def derivative(f):
        return lambda x: c.jvp(lambda x: f(x[0]), [x], [x * 0.0 + 1.0])

    def loss(p, x):
        def field(x):
            return mlp(c, p[:-2], x, c.tanh) @ p[-2] + p[-1]

        return c.sum((derivative(derivative(derivative(derivative(field))))(x) - field(x)) ** 2)

    d = Data(c)
    return _compiled(
        c,
        lambda p, x: c.grad(lambda p: loss(p, x))(p),
        d.dense(1, 64, 64, 64, 1),
        d.normal(n(1024), 1),
    )


@workload("field")
def kalman_filter_grad(c, n):
    """Many small solves in a long loop."""

    def loss(p, observations, mean, covariance):
        def step(state, y):
            mean, spread, total = state
            mean, spread = p[0] @ mean, p[0] @ spread @ c.transpose(p[0], (1, 0)) + covariance
            gain = c.transpose(c.solve(spread + covariance * p[1], spread), (0, 2, 1))
            return mean + gain @ (y - mean), spread - gain @ spread, total + c.sum((y - mean) ** 2)

        return c.scan(step, (mean, covariance, c.sum(mean)), observations)[2]

    d, batch = Data(c), n(64)
    identities = c.array(np.tile(np.eye(6, dtype=np.float32), (batch, 1, 1)))
    data = d.normal(100, batch, 6, 1), d.normal(batch, 6, 1), identities
    return _compiled(
        c,
        lambda p, *data: c.grad(lambda p: loss(p, *data))(p),
        [d.normal(6, 6, scale=0.2), d.normal(1, scale=0.01) + 0.5],
        *data,
    )


@workload("field")
def sliced_distance_grad(c, n):
    """Sorts, and the largest few of each row."""

    def loss(p, y, directions):
        a, b = (c.sort(directions @ points) for points in (p[0], y))
        return c.sum(c.top_k((a - b) ** 2, 64))

    d = Data(c)
    return _compiled(
        c,
        lambda p, *data: c.grad(lambda p: loss(p, *data))(p),
        [d.normal(16, n(4096))],
        d.normal(16, n(4096)),
        d.normal(128, 16),
    )
