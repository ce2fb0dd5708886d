"""Random programs, whose sparse derivatives must equal their dense ones at several points.

The program's indices, masks and factors are at random constants, which the pattern may use, or
tensors that change from point to point, which it must not.
"""

import numpy as np
from support.random_programs import RandomProgram

import tapeflow as tf
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.primitives import layout
from tapeflow._src.primitives.cumulative import cumprod, cumsum

SIZES = (0, 1, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 6, 7)


class Program(RandomProgram):
    """Adds loops, branches, lists and custom gradients, all in float64."""

    def fresh(self, dims):
        self.dtype = tf.float64
        return super().fresh(dims)

    def mixer(self, x):
        """A function that makes each element of a value like `x` depend on few others."""
        order = self.rng.permutation(x.type.size)
        shuffled = self.rng.random() < 0.7

        def mix(y):
            flat = layout.reshape(y, [x.type.size])
            other = tf.gather(flat, order) if shuffled else tf.roll(flat, 1, 0)
            return tf.sin(y) * layout.reshape(other, x.dims)

        return mix

    def step_branch(self, x):
        a, b = self.mixer(x), self.mixer(x)
        return tf.cond(self.fresh([]) > 0, lambda: a(x), lambda: b(x) + 1)

    def step_loop(self, x):
        mix, stop = self.mixer(x), 2 + 2 * self.fresh([])
        start = tf.constant(0, tf.float64)
        return tf.while_loop(lambda i, y: i < stop, lambda i, y: (i + 1, mix(y)), (start, x))[1]

    def step_scan(self, x):
        if not x.dims or not x.type.size:
            return None
        mix = self.mixer(x[0])
        step = self.pick([lambda state, row: mix(state) + row, lambda state, row: mix(row)])
        return tf.scan(step, x, reverse=self.pick([False, True]))

    def step_list(self, x):
        if not x.dims or not x.type.size:
            return None
        grows = self.pick([False, True])
        rows = tf.TensorArray(x.dtype, x.dims[0], dynamic_size=grows, clear_after_read=False)
        rows = rows.unstack(x)
        source, target = (
            self.given(self.rng.integers(x.dims[0], size=(), dtype="i4")) for _ in "ab"
        )
        return tf.ensure_shape(rows.write(target, tf.sin(rows.read(source))).stack(), x.dims)

    def step_custom(self, x):
        order = self.rng.permutation(x.type.size)

        @tf.custom_gradient
        def shuffled_gradient(y):
            def rule(upstream):
                return tf.reshape(tf.gather(tf.reshape(upstream, [-1]), order), x.dims) * y

            return tf.sin(y), rule

        return shuffled_gradient(x)

    def step_cumulative(self, x):
        return self.pick([cumsum, cumprod])(tf.tanh(x), len(x.dims) - 1) if x.dims else None


def trial(seed):
    # The entries of short programs are often assembled, and those of long ones seldom.
    program = Program(seed, SIZES, limit=150, steps=7 if seed % 2 else 3)
    rng = program.rng

    def drawn(like):
        if like.dtype.kind == "i":
            return rng.permutation(like.ravel()).reshape(like.shape)
        return np.where(rng.random(like.shape) < 0.4, 0, rng.uniform(-1, 1, like.shape))

    others = [drawn(x) for x in program.arrays[1:]]
    variables = {i: tf.Variable(x) for i, x in enumerate(others) if rng.random() < 0.3}
    second_order = rng.random() < 0.35

    def f(x):
        inputs = [tf.convert_to_tensor(variables.get(i, value)) for i, value in enumerate(others)]
        outputs = replay(program.graph, [x, *inputs])
        if second_order:
            return sum(tf.reduce_sum(tf.sin(y)) for y in outputs)
        return tf.concat([tf.reshape(y, [-1]) for y in outputs], 0)

    if second_order:
        sparse, dense = tf.func.sparse_hessian(f), tf.func.hessian(f)
    else:
        sparse = tf.func.sparse_jacobian(f, mode=program.pick(["auto", "forward", "reverse"]))
        dense = tf.func.jacrev(f)
    both = tf.function(lambda x: (sparse(x), dense(x)))
    for _ in range(3):
        found, expected = both(rng.uniform(-1, 1, program.arrays[0].shape))
        values, inside = np.zeros(expected.shape), np.zeros(expected.shape, bool)
        if len(found.values):
            places = tuple(found.indices.numpy().T)
            values[places], inside[places] = np.squeeze(found.values), True
        message = f"seed {seed}\n{program.graph}"
        np.testing.assert_allclose(np.where(inside, 0, expected), 0, atol=1e-300, err_msg=message)
        np.testing.assert_allclose(values, expected, 1e-9, 1e-11, err_msg=message)
        for i, variable in variables.items():
            variable.assign(drawn(others[i]))
