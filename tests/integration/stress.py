"""Long runs whose memory must stay flat, and long programs whose cost must stay linear.

`python tests/integration/stress.py [NAME...]` prints the figures, and fails if they grow.
"""

import gc
import itertools
import subprocess
import sys
import time

import numpy as np

import tapeflow as tf


def resident_megabytes():
    gc.collect()
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * 4096 / 2**20


def eager_op():
    x = tf.ones([16])
    return lambda i: x * float(i)


def training_step():
    w, x = tf.Variable(tf.ones([8, 8])), tf.ones([4, 8])

    def step(_=None):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(x @ w) ** 2)
        w.assign_sub(0.01 * tape.gradient(loss, w))

    return step


def compiled_step():
    step = tf.function(training_step())
    return lambda _: step()


def new_shape():
    return lambda i: tf.tanh(tf.ones([1 + i % 100, 1 + i // 100]))


def new_function():
    x = tf.ones([4])
    return lambda i: tf.function(lambda x: tf.sin(x) * (i + 0.5))(x)


REPEATED = {
    eager_op: 1_000_000,
    training_step: 100_000,
    compiled_step: 100_000,
    new_shape: 10_000,
    new_function: 10_000,
}


def memory_by_quarter(make, count):
    step, steps, sizes = make(), itertools.count(), []
    for _ in range(4):
        for i in itertools.islice(steps, count // 4):
            step(i)
        sizes.append(resident_megabytes())
    return sizes


def chain_slope(x, length):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = x
        for _ in range(length):
            y = tf.sin(y)
    return tape.gradient(y, x)


def long_tape(length):
    return chain_slope(tf.constant(1.0, tf.float64), length)


def long_graph(length):
    return tf.function(chain_slope, autograph=False)(tf.constant(1.0, tf.float64), length)


CHAINS = {long_tape: 1_000_000, long_graph: 1_000_000}


def chain_seconds(run, length):
    """The time to build, differentiate and free a chain of sines."""
    start = time.process_time()
    slope = float(run(length))
    gc.collect()
    seconds = time.process_time() - start
    y, expected = 1.0, 1.0
    for _ in range(length):
        y, expected = np.sin(y), expected * np.cos(y)
    np.testing.assert_allclose(slope, expected, 1e-7)
    return seconds


def large_tensor():
    """Positions past 2^31 in each kind of kernel. Needs 7 GB."""
    rows, columns = 2**16 + 1, 2**15
    ramp = (np.arange(rows) % 100).astype(np.int8)
    x = tf.constant(ramp[:, None]) + tf.ones([columns], tf.int8)
    flat, last = tf.reshape(x, [-1]), rows * columns - 1
    assert int(tf.size(x, tf.int64)) == last + 1 > 2**31
    assert int(flat[last]) == int(tf.gather(flat, np.int64(last))) == ramp[-1] + 1
    np.testing.assert_array_equal(tf.reduce_max(x, 1), ramp + 1)
    np.testing.assert_array_equal(tf.transpose(x)[-1], ramp + 1)
    total = tf.function(lambda x: tf.reduce_sum(tf.cast(x, tf.int64)))(flat)
    assert int(total) == (ramp.astype(int) + 1).sum() * columns
    changed = tf.tensor_scatter_nd_update(flat, np.array([[last]]), np.int8([127]))
    assert int(tf.argmax(changed)) == last


def report(name):
    job = globals()[name]
    if job in REPEATED:
        sizes = memory_by_quarter(job, REPEATED[job])
        print(f"{name}: {REPEATED[job]:,} times, MB by quarter:", *(f"{s:.1f}" for s in sizes))
        assert sizes[3] - sizes[1] < 0.05 * sizes[1], "memory grows"
    elif job in CHAINS:
        chain_seconds(job, 100)
        short, long = (chain_seconds(job, CHAINS[job] // part) for part in (10, 1))
        print(f"{name}: {long:.2f} s for {CHAINS[job]:,} ops, {short:.2f} s for a tenth")
        assert long < 25 * short, "time grows faster than the length"
    else:
        job()
        print(f"{name}: right")


if __name__ == "__main__":
    names = sys.argv[1:] or [job.__name__ for job in [*REPEATED, *CHAINS, large_tensor]]
    if len(names) == 1:
        report(*names)
    else:
        sys.exit(sum(subprocess.call([sys.executable, __file__, name]) != 0 for name in names))
