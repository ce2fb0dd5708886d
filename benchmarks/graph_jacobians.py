"""Times pfor against for_loop, for Jacobians and per-example gradients in graph mode.

Each problem is a function of (sizes, use_pfor) that adds its result to the default graph. The
tests run the same problems at small sizes.
"""

import argparse
import functools
import statistics
import time
from typing import NamedTuple

import numpy as np

import tapeflow as tf
from tapeflow import parallel_for

v1 = tf.compat.v1


class Sizes(NamedTuple):
    batch: int = 32
    width: int = 32
    depth: int = 10  # Layers, or time steps.
    hessian_width: int = 4
    image: int = 28
    filters: int = 16


def noise(*shape):
    return tf.constant(np.random.default_rng(shape).normal(size=shape), tf.float32)


def dense_net(sizes):
    layers = [v1.layers.Dense(sizes.width, tf.nn.tanh) for _ in range(sizes.depth)]
    return tf.layers.Sequential(layers), noise(sizes.batch, sizes.width)


def unrolled_lstm(sizes):
    """A model from (inputs, first memory) to the last memory."""
    cell = v1.nn.rnn_cell.BasicLSTMCell(sizes.width)

    def model(inputs, memory=None):
        state = cell.zero_state(inputs.shape[0], tf.float32)
        state = state if memory is None else state._replace(c=memory)
        for x in tf.unstack(inputs, axis=1):
            _, state = cell(x, state)
        return state.c

    return model, noise(sizes.batch, sizes.depth, sizes.width)


def convnet(data_format, sizes):
    same = {"padding": "same", "data_format": data_format}
    layers = []
    for filters in (sizes.filters, 2 * sizes.filters):
        layers += [v1.layers.Conv2D(filters, 5, activation=tf.nn.relu, **same)]
        layers += [v1.layers.MaxPooling2D(2, 2, **same)]
    layers += [v1.layers.flatten, v1.layers.Dense(sizes.width, tf.nn.relu), v1.layers.Dense(10)]
    images = noise(sizes.batch, sizes.image, sizes.image)
    axis = 1 if data_format == "channels_first" else 3
    return tf.layers.Sequential(layers), tf.expand_dims(images, axis)


def dense_batch_jacobian(sizes, use_pfor):
    model, x = dense_net(sizes)
    return parallel_for.batch_jacobian(model(x), x, use_pfor)


def lstm_derivative(derive, order, sizes, use_pfor):
    if order == 2:
        sizes = sizes._replace(width=sizes.hessian_width, batch=sizes.hessian_width)
    model, x = unrolled_lstm(sizes)
    memory = noise(sizes.batch, sizes.width)
    result = model(x, memory)
    for _ in range(order):
        result = derive(result, memory, use_pfor)
    return result


def dynamic_rnn_batch_jacobian(sizes, use_pfor):
    x, cell = (
        noise(sizes.batch, sizes.depth, sizes.width),
        v1.nn.rnn_cell.BasicLSTMCell(sizes.width),
    )
    lengths = np.linspace(0, sizes.depth, sizes.batch).astype(np.int32)
    _, state = v1.nn.dynamic_rnn(cell, x, lengths, dtype=tf.float32)
    return parallel_for.batch_jacobian(state.c, x, use_pfor)


def per_example(make, jacobian, sizes, use_pfor):
    """The model makes its variables in the body of the loop."""
    model, x = make(sizes._replace(batch=max(sizes.batch // 8, 2)) if jacobian else sizes)

    def body(i):
        y = model(tf.gather(x, i)[None])
        if jacobian:
            return parallel_for.jacobian(y, v1.trainable_variables(), use_pfor)
        loss = v1.losses.softmax_cross_entropy(tf.one_hot([i % y.shape[1]], y.shape[1]), y)
        return tf.gradients(loss, v1.trainable_variables())

    if use_pfor:
        return parallel_for.pfor(body, x.shape[0])
    model(x[:1])  # for_loop must be told how many results there are.
    return parallel_for.for_loop(body, [tf.float32] * len(v1.trainable_variables()), x.shape[0])


MODELS = {
    "dense": dense_net,
    "lstm": unrolled_lstm,
    "convnet_channels_last": functools.partial(convnet, "channels_last"),
    "convnet_channels_first": functools.partial(convnet, "channels_first"),
}
PROBLEMS = {
    "dense_batch_jacobian": dense_batch_jacobian,
    "lstm_batch_jacobian": functools.partial(lstm_derivative, parallel_for.batch_jacobian, 1),
    "dynamic_rnn_batch_jacobian": dynamic_rnn_batch_jacobian,
    "lstm_hessian": functools.partial(lstm_derivative, parallel_for.jacobian, 2),
    "lstm_batch_hessian": functools.partial(lstm_derivative, parallel_for.batch_jacobian, 2),
    **{
        f"{name}_per_example_{what}": functools.partial(per_example, make, what == "jacobians")
        for name, make in MODELS.items()
        for what in ("gradients", "jacobians")
    },
}


def prepare(name, sizes, use_pfor):
    """An initialized session, and the problem's tensors. The weights depend only on `sizes`."""
    with tf.Graph().as_default():
        v1.set_random_seed(0)
        fetches, session = PROBLEMS[name](sizes, use_pfor), v1.Session()
        session.run(v1.global_variables_initializer())
    return session, tf.nest.flatten(fetches)


def measure(name, use_pfor, seconds):
    """The results, and the median time of a run after the one that compiles."""
    session, fetches = prepare(name, Sizes(), use_pfor)
    results, times = session.run(fetches), []
    while sum(times) < seconds or len(times) < 3:
        start = time.perf_counter()
        session.run(fetches)
        times.append(time.perf_counter() - start)
    return results, statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the problems whose name contains this")
    parser.add_argument("--seconds", type=float, default=0.5, help="time spent on each measure")
    options = parser.parse_args()
    print(f"{'problem':46}{'pfor ms':>10}{'for_loop ms':>13}{'ratio':>8}")
    for name in (name for name in PROBLEMS if options.only in name):
        (found, fast), (expected, slow) = (measure(name, x, options.seconds) for x in (True, False))
        for a, b in zip(found, expected, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-4)
        print(f"{name:46}{fast * 1e3:10.2f}{slow * 1e3:13.2f}{slow / fast:8.1f}", flush=True)


if __name__ == "__main__":
    main()
