"""More of the larger workloads: derivatives of whole models."""

import functools

import numpy as np
from workloads import (
    GROUPS,
    Data,
    _compiled,
    _digits,
    _per_example,
    _resnet50_problem,
    cross_entropy,
    mlp,
    workload,
)

GROUPS["models"] = {}
HEADS = 4


@workload("models")
def resnet50_hvp_eager(c, n):
    """Forward over back, one op at a time."""
    loss, *args = _resnet50_problem(c, n(8))
    return functools.partial(
        lambda p, v, *data: c.jvp(c.grad(lambda p: loss(p, *data)), p, v), *args
    )


@workload("models")
def mnist_dropout_per_example_grad(c, n):
    """Each example draws its own mask. Generators differ, so values are compared at rate 0."""

    def loss(p, rate, image, label, seed):
        x = c.reshape(image, [1, 28, 28, 1])
        for w, b in (p[0:2], p[2:4]):
            x = c.max_pool(c.relu(c.conv2d(x, w, 1, 2) + b), 2, 2, 0)
        x = c.dropout(mlp(c, p[4:6], c.reshape(x, [1, -1])), rate, seed)
        return cross_entropy(c, c.reshape(x @ p[6] + p[7], [-1]), label)

    def gradients(p, rate, *batch):
        return c.random_vmap(lambda *one: c.grad(lambda p: loss(p, rate, *one))(p), *batch)

    params, *batch = _digits(c, n(128))
    batch.append(c.array(np.arange(n(128), dtype=np.float32)))
    rate = c.array(np.array(0.4, np.float32))
    run = _compiled(c, gradients, params, rate, *batch)
    run.repeatable = functools.partial(run.func, params, rate * 0.0, *batch)
    return run


@workload("models")
def weight_jacobian(c, n):
    """Of every output of a batch, with no hint that the examples are independent."""

    def f(p, x):
        return c.jacobian(lambda p: mlp(c, p[:-2], x, c.tanh) @ p[-2] + p[-1])(p)

    d = Data(c)
    return _compiled(c, f, d.dense(256, n(128), n(128), 10), d.normal(n(64), 256))


def layer_norm(c, x, scale, offset):
    width = float(x.shape[-1])
    x = x - c.sum(x, -1)[:, None] / width
    return x * c.rsqrt(c.sum(x * x, -1)[:, None] / width + 1e-5) * scale + offset


def attention(c, x, into, out):
    tokens, width = x.shape
    queries, keys, values = (
        c.transpose(c.reshape(part, [tokens, HEADS, -1]), (1, 0, 2))
        for part in c.split(x @ into, 3)
    )
    scores = queries @ c.transpose(keys, (0, 2, 1)) * (HEADS / width) ** 0.5
    return c.reshape(c.transpose(c.softmax(scores) @ values, (1, 0, 2)), [tokens, width]) @ out


def transformer(c, params, x):
    """The logits of one sequence of embedded tokens. The last parameter is the classifier."""
    for start in range(0, len(params) - 1, 10):
        p = params[start : start + 10]
        x = x + attention(c, layer_norm(c, x, *p[0:2]), *p[2:4])
        x = x + mlp(c, p[6:8], layer_norm(c, x, *p[4:6])) @ p[8] + p[9]
    return (c.sum(x, 0)[None] / float(x.shape[0]) @ params[-1])[0]


@workload("models")
def transformer_per_example_grad(c, n):
    def norm():
        return [d.normal(width, scale=0.1) + 1.0, d.normal(width, scale=0.1)]

    def block():
        heads = [d.weight(width, 3 * width, gain=1.0), d.weight(width, width, gain=1.0)]
        return norm() + heads + norm() + d.dense(width, 4 * width, width)

    def loss(p, tokens, label):
        return cross_entropy(c, transformer(c, p, tokens), label)

    d, width, batch = Data(c), HEADS * n(32), n(64)
    params = [*block(), *block(), d.weight(width, 10, gain=0.1)]
    return _per_example(c, c.grad, loss, params, d.normal(batch, n(64), width), d.onehot(batch, 10))
