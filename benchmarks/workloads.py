"""The race's workloads, written once against the small interface in contenders.py.

A workload takes a contender `c` and a size function `n`, and returns a function of no
arguments that does the work once. Every array that the work depends on is passed as an
argument, so that no compiler can fold the work into a constant.
"""

import functools

import numpy as np

GROUPS = {"eager": {}, "batched": {}, "large": {}}


def workload(group):
    def register(build):
        GROUPS.setdefault(group, {})[build.__name__] = build
        return build

    return register


class Data:
    """Seeded float32 arrays, the same for every contender."""

    def __init__(self, c):
        self.c, self.rng = c, np.random.default_rng(0)

    def normal(self, *shape, scale=1.0):
        return self.c.array((scale * self.rng.standard_normal(shape)).astype(np.float32))

    def weight(self, *shape, gain=2.0):
        return self.normal(*shape, scale=(gain / np.prod(shape[:-1])) ** 0.5)

    def onehot(self, rows, classes):
        return self.c.array(
            np.eye(classes, dtype=np.float32)[self.rng.integers(classes, size=rows)]
        )

    def integers(self, high, *shape):
        return self.c.array(self.rng.integers(high, size=shape).astype(np.int32))

    def dense(self, *widths):
        pairs = zip(widths, widths[1:], strict=False)
        return [p for i, o in pairs for p in (self.weight(i, o), self.normal(o, scale=0.1))]

    def lstm(self, size):
        return [self.weight(2 * size, 4 * size, gain=1.0), self.normal(4 * size, scale=0.1)]

    def convnet(self):
        first = [self.weight(5, 5, 1, 32), self.normal(32, scale=0.1)]
        second = [self.weight(5, 5, 32, 64), self.normal(64, scale=0.1)]
        return first + second + self.dense(7 * 7 * 64, 1024, 10)


def mlp(c, params, x, activation=None):
    for w, b in zip(params[::2], params[1::2], strict=False):
        x = (activation or c.relu)(x @ w + b)
    return x


def lstm(c, params, steps, cell):
    """The final cell state; `steps` is a list of [batch, size] inputs."""
    hidden = c.zeros_like(cell)
    for x in steps:
        i, j, f, o = c.split(c.concat([x, hidden], -1) @ params[0] + params[1], 4)
        cell = cell * c.sigmoid(f + 1.0) + c.sigmoid(i) * c.tanh(j)
        hidden = c.tanh(cell) * c.sigmoid(o)
    return cell


def convnet(c, params, image):
    x = c.reshape(image, [1, 28, 28, 1])
    for w, b in (params[0:2], params[2:4]):
        x = c.max_pool(c.relu(c.conv2d(x, w, 1, 2) + b), 2, 2, 0)
    x = c.relu(c.reshape(x, [1, -1]) @ params[4] + params[5])
    return c.reshape(x @ params[6] + params[7], [-1])


def cross_entropy(c, logits, onehot):
    return -c.sum(onehot * c.log_softmax(logits))


# Eager: one Python call per op, so dispatch and the tape are what is measured.


@workload("eager")
def multiply_2(c, n):
    m = Data(c).normal(2)
    return lambda: m * m


@workload("eager")
def add_scalar_2x2(c, n):
    m = Data(c).normal(2, 2)
    return lambda: m + 1.5


@workload("eager")
def matmul_2x2(c, n):
    m = Data(c).normal(2, 2)
    return lambda: m @ m


@workload("eager")
def index_row(c, n):
    m = Data(c).normal(4, 4)
    return lambda: m[1]


@workload("eager")
def logsumexp_2x2(c, n):
    m = Data(c).normal(2, 2)
    return lambda: c.logsumexp(m)


@workload("eager")
def conv2d_8x28x28x3(c, n):
    d = Data(c)
    x, w = d.normal(n(8), 28, 28, 3), d.normal(1, 3, 3, 1)
    return lambda: c.conv2d(x, w, 1, 0)


@workload("eager")
def matmul_100x784(c, n):
    d = Data(c)
    a, b = d.normal(n(100), 784), d.normal(784, n(100))
    return lambda: a @ b


@workload("eager")
def function_call_2x2(c, n):
    m, f = Data(c).normal(2, 2), c.compile(lambda m: m @ m)
    return lambda: f(m)


@workload("eager")
def grad_matmul_2x2(c, n):
    m, f = Data(c).normal(2, 2), c.grad(lambda p: c.sum(p[0] @ p[0]))
    return lambda: f([m])


@workload("eager")
def jvp_matmul_256x2096(c, n):
    d = Data(c)
    primals, tangents = ([d.normal(n(256), 2096), d.normal(2096, n(256))] for _ in range(2))
    return lambda: c.jvp(lambda p: p[0] @ p[1], primals, tangents)


def _mlp_grad(c, n, layers):
    d = Data(c)
    widths = [784] + [n(100)] * layers + [10]
    weights = [d.weight(i, o) for i, o in zip(widths, widths[1:], strict=False)]
    x, y = d.normal(1, 784), d.onehot(1, 10)

    def loss(weights):
        h = x
        for w in weights[:-1]:
            h = c.relu(h @ w)
        return cross_entropy(c, h @ weights[-1], y)

    f = c.grad(loss)
    return lambda: f(weights)


@workload("eager")
def grad_mlp_2_layers(c, n):
    return _mlp_grad(c, n, 2)


@workload("eager")
def grad_mlp_10_layers(c, n):
    return _mlp_grad(c, n, 10)


# Batched: vectorized Jacobians, Hessians and per-example gradients, compiled.


def _compiled(c, f, *args):
    return functools.partial(c.compile(f), *args)


@workload("batched")
def fc_batch_jacobian(c, n):
    d = Data(c)
    params, x = d.dense(*[n(32)] * 21), d.normal(n(100), n(32))
    return _compiled(c, lambda p, x: c.batch_jacobian(lambda x: mlp(c, p, x), x), params, x)


def _lstm_args(c, batch, size, steps):
    d = Data(c)
    return d.lstm(size), [d.normal(batch, size) for _ in range(steps)], d.normal(batch, size)


@workload("batched")
def lstm_batch_jacobian(c, n):
    def f(p, steps, cell):
        return c.batch_jacobian(lambda cell, *steps: lstm(c, p, steps, cell), cell, *steps)

    return _compiled(c, f, *_lstm_args(c, n(100), n(32), 8))


@workload("batched")
def lstm_hessian(c, n):
    def f(p, steps, cell):
        return c.jacobian(c.jacobian(lambda p: lstm(c, p, steps, cell)))(p)

    return _compiled(c, f, *_lstm_args(c, 2, 2, n(10)))


@workload("batched")
def lstm_batch_hessian(c, n):
    def f(p, steps, cell):
        def flat_jacobian(cell, *steps):
            j = c.batch_jacobian(lambda cell, *steps: lstm(c, p, steps, cell), cell, *steps)
            return c.reshape(j, [cell.shape[0], -1])

        return c.batch_jacobian(flat_jacobian, cell, *steps)

    return _compiled(c, f, *_lstm_args(c, n(4), 4, n(10)))


def _per_example(c, transform, f, params, *batch):
    def mapped(p, *batch):
        return c.vmap(lambda *one: transform(lambda p: f(p, *one))(p), *batch)

    return _compiled(c, mapped, params, *batch)


@workload("batched")
def fc_per_example_grad(c, n):
    def loss(p, x):
        out = mlp(c, p[:-2], x[None]) @ p[-2] + p[-1]
        return c.sum(out * out) / 2

    d = Data(c)
    return _per_example(c, c.grad, loss, d.dense(*[n(32)] * 4, 1), d.normal(n(100), n(32)))


@workload("batched")
def lstm_per_example_grad(c, n):
    def loss(p, cell, *steps):
        out = lstm(c, p, [x[None] for x in steps], cell[None])
        return c.sum(out * out) / 2

    params, steps, cell = _lstm_args(c, n(100), n(32), 8)
    return _per_example(c, c.grad, loss, params, cell, *steps)


@workload("batched")
def fc_per_example_jacobian(c, n):
    d = Data(c)
    params, x = d.dense(*[n(32)] * 4), d.normal(n(128), n(32))
    return _per_example(c, c.jacobian, lambda p, x: mlp(c, p, x[None])[0], params, x)


@workload("batched")
def laplacian(c, n):
    """The trace of each example's input Hessian, as physics-informed networks need."""

    def f(p, x):
        def field(x):
            return mlp(c, p[:-2], x, c.tanh) @ p[-2] + p[-1]

        hessian = c.batch_jacobian(lambda x: c.batch_jacobian(field, x)[:, 0], x)
        return c.sum(hessian * c.array(np.eye(x.shape[1], dtype=np.float32)), (1, 2))

    d = Data(c)
    return _compiled(c, f, d.dense(n(16), 64, 64, 64, 1), d.normal(n(256), n(16)))


# Large: convolutional networks, where kernels and memory are what is measured.


def _digits(c, batch):
    d = Data(c)
    return d.convnet(), d.normal(batch, 28, 28), d.onehot(batch, 10)


@workload("large")
def mnist_per_example_grad(c, n):
    def loss(p, image, label):
        return cross_entropy(c, convnet(c, p, image), label)

    return _per_example(c, c.grad, loss, *_digits(c, n(128)))


@workload("large")
def mnist_per_example_jacobian(c, n):
    params, images, _ = _digits(c, n(16))
    return _per_example(c, c.jacobian, lambda p, image: convnet(c, p, image), params, images)


@workload("large")
def mnist_clipped_grad(c, n):
    """One DP-SGD step as users write it: per-example gradients, clipped, then summed."""

    def f(p, images, labels):
        def one(image, label):
            return c.grad(lambda p: cross_entropy(c, convnet(c, p, image), label))(p)

        grads = c.vmap(one, images, labels)
        squares = sum(c.sum(g * g, tuple(range(1, len(g.shape)))) for g in grads)
        scale = c.rsqrt(c.relu(squares - 1.0) + 1.0)
        return [c.sum(g * c.reshape(scale, [-1] + [1] * (len(g.shape) - 1)), (0,)) for g in grads]

    return _compiled(c, f, *_digits(c, n(128)))


def _resnet50(c, weight, x):
    """ResNet-50 with batch statistics; `weight(*shape)` hands out the next parameter."""

    def conv_norm(x, size, channels, stride):
        x = c.conv2d(x, weight(size, size, x.shape[-1], channels), stride, size // 2)
        return c.batch_norm(x, weight(channels), weight(channels))

    x = c.max_pool(c.relu(conv_norm(x, 7, 64, 2)), 3, 2, 1)
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = c.relu(conv_norm(x, 1, width, 1))
            y = conv_norm(c.relu(conv_norm(y, 3, width, stride)), 1, 4 * width, 1)
            x = c.relu(y + (conv_norm(x, 1, 4 * width, stride) if block == 0 else x))
    return c.sum(x, (1, 2)) / float(x.shape[1] * x.shape[2]) @ weight(2048, 1000)


def _resnet50_problem(c, batch):
    d, params = Data(c), []

    def create(*shape):
        params.append(d.weight(*shape) if len(shape) > 1 else d.normal(*shape, scale=0.05) + 0.3)
        return params[-1]

    _resnet50(c, create, d.normal(2, 32, 32, 3))

    def loss(p, images, labels):
        weights = iter(p)
        return cross_entropy(c, _resnet50(c, lambda *_: next(weights), images), labels) / batch

    vector = [d.normal(*p.shape, scale=0.01) for p in params]
    return loss, params, vector, d.normal(batch, 224, 224, 3), d.onehot(batch, 1000)


@workload("large")
def resnet50_grad(c, n):
    loss, params, _, *data = _resnet50_problem(c, n(8))
    return _compiled(c, lambda p, *data: c.grad(lambda p: loss(p, *data))(p), params, *data)


@workload("large")
def resnet50_hvp_forward_over_back(c, n):
    loss, *args = _resnet50_problem(c, n(8))
    return _compiled(c, lambda p, v, *data: c.jvp(c.grad(lambda p: loss(p, *data)), p, v), *args)


@workload("large")
def resnet50_hvp_back_over_back(c, n):
    def f(p, v, *data):
        gradient = c.grad(lambda p: loss(p, *data))
        return c.grad(lambda p: sum(c.sum(g * u) for g, u in zip(gradient(p), v, strict=False)))(p)

    loss, *args = _resnet50_problem(c, n(8))
    return _compiled(c, f, *args)


@workload("large")
def resnet50_hvp_back_over_forward(c, n):
    loss, *args = _resnet50_problem(c, n(8))
    return _compiled(
        c, lambda p, v, *data: c.grad(lambda p: c.jvp(lambda p: loss(p, *data), p, v))(p), *args
    )
