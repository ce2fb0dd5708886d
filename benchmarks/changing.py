"""Sizes that never repeat, as with text, graphs and sampled batches. Each call takes new ones."""

import functools

import numpy as np
from field import language_model, next_token_loss
from workloads import Data, mlp, workload


def _each_call_new(step, make):
    """The race calls `run.at(k)` once for each k, so all contenders meet the same sizes."""

    def run():
        return step(*make(0))

    run.at = lambda call: functools.partial(step, *make(call))
    return run


def _changing_text(c, wrap):
    d = Data(c)
    params = language_model(d, 1024, 2048, 128, 2)
    words = d.rng.integers(1024, size=(2, 2048)).astype(np.int32)
    step = wrap(lambda p, *data: c.grad(lambda p: next_token_loss(c, p, *data))(p))

    def make(call):
        length = 32 + call
        return (
            params,
            c.array(words[:, :length].copy()),
            c.array(words[:, 1 : length + 1].copy()),
            c.array(np.arange(length, dtype=np.int32)),
        )

    return _each_call_new(step, make)


@workload("changing")
def new_length_eager(c, n):
    return _changing_text(c, lambda f: f)


@workload("changing")
def new_length_compiled(c, n):
    return _changing_text(c, c.compile_for_any_size)


@workload("changing")
def new_batch_clipped(c, n):
    """DP-SGD draws each example independently, so the size of the batch differs at every step."""

    def f(p, x):
        grads = c.vmap(lambda x: c.grad(lambda p: c.sum(mlp(c, p, x[None], c.tanh) ** 2))(p), x)
        squares = sum(c.sum(g * g, tuple(range(1, len(g.shape)))) for g in grads)
        scale = c.rsqrt(c.relu(squares - 1.0) + 1.0)
        return [c.sum(g * c.reshape(scale, [-1] + [1] * (len(g.shape) - 1)), (0,)) for g in grads]

    d = Data(c)
    params, rows = d.dense(128, 128, 128, 10), d.rng.standard_normal((512, 128)).astype(np.float32)
    return _each_call_new(
        c.compile_for_any_size(f), lambda call: (params, c.array(rows[: 64 + call]))
    )


@workload("changing")
def new_shape_small_ops(c, n):
    rows = np.random.default_rng(0).standard_normal((512, 8)).astype(np.float32)
    return _each_call_new(
        lambda x: c.sum(c.tanh(x * 2.0 + x), (0,)), lambda call: (c.array(rows[: 2 + call]),)
    )
