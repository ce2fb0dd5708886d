#!/usr/bin/env python3
"""What asynchronous eager mode gains when Python and kernels overlap, and what it costs an op.

Kernels get one thread, so that a second core is free for Python. Each time is the best of 7.
"""

import contextlib
import time

import tapeflow as tf

MODES = {"synchronous": contextlib.nullcontext, "asynchronous": tf.experimental.async_scope}


def seconds_per_step(step, start, steps, scope=contextlib.nullcontext):
    times = []
    for _ in range(7):
        value, begin = start, time.perf_counter()
        with scope():
            for _ in range(steps):
                value = step(value)
        times.append((time.perf_counter() - begin) / steps)
    return min(times)


def python_work(count):
    """Stands for loading data or logging: it holds the GIL and calls no op."""
    total = 0
    for i in range(count):
        total += i
    return total


def overlap():
    weights = tf.random.stateless_normal([384, 384], [0, 1], stddev=384**-0.5)

    def kernels(x):
        return tf.tanh(tf.matmul(x, weights))

    def both(x):
        x = kernels(x)
        python_work(count)
        return x

    kernel_time = seconds_per_step(kernels, weights, 50)
    count = round(10_000 * kernel_time / seconds_per_step(lambda _: python_work(10_000), 0, 20))
    python_time = seconds_per_step(lambda _: python_work(count), 0, 50)
    print(f"a step of {1e6 * kernel_time:.0f} us of kernels and {1e6 * python_time:.0f} of Python")
    for name, scope in MODES.items():
        print(f"  {name:13}{1e6 * seconds_per_step(both, weights, 50, scope):8.0f} us")


def small_ops():
    one = tf.constant(1.0)
    print("adding two scalars")
    for name, scope in MODES.items():
        print(f"  {name:13}{1e9 * seconds_per_step(lambda x: x + one, one, 20_000, scope):8.0f} ns")
    cost = seconds_per_step(lambda _: float(one + one), 0, 200, MODES["asynchronous"])
    print(f"  queued, and read at once {1e9 * cost:.0f} ns")


if __name__ == "__main__":
    tf.config.threading.set_intra_op_parallelism_threads(1)
    overlap()
    small_ops()
