"""A physics-informed network for Burgers' equation u_t + u u_x = nu u_xx, trained with Adam."""

import itertools

import numpy as np

NU, STEPS = 0.01 / np.pi, 40


def run(tf):
    rng = np.random.default_rng(1)

    class Dense(tf.Module):
        def __init__(self, fan_in, fan_out, name=None):
            super().__init__(name=name)
            self.w = tf.Variable(rng.normal(size=(fan_in, fan_out)) / np.sqrt(fan_in), name="w")
            self.b = tf.Variable(0.1 * rng.normal(size=fan_out), name="b")

        def __call__(self, x):
            return tf.matmul(x, self.w) + self.b

    class Field(tf.Module):
        def __init__(self, sizes):
            super().__init__()
            self.layers = [Dense(m, n) for m, n in itertools.pairwise(sizes)]

        def __call__(self, t, x):
            h = tf.stack([2.0 * t - 1.0, x], axis=-1)
            for layer in self.layers[:-1]:
                h = tf.tanh(layer(h))
            return tf.squeeze(self.layers[-1](h), axis=-1)

    u = Field([2, 20, 20, 20, 1])
    params = u.trainable_variables
    t_in, x_in = tf.constant(rng.uniform(0, 1, 256)), tf.constant(rng.uniform(-1, 1, 256))
    x0 = tf.linspace(tf.constant(-1.0, tf.float64), 1.0, 48)
    t_wall = tf.constant(rng.uniform(0, 1, 32))

    def residual(t, x):
        with tf.GradientTape(persistent=True) as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch([t, x])
                value = u(t, x)
            u_t, u_x = inner.gradient(value, [t, x])
        return u_t + value * u_x - NU * outer.gradient(u_x, x)

    def loss_terms():
        start = u(tf.zeros_like(x0), x0) + tf.sin(np.pi * x0)
        walls = tf.concat([u(t_wall, side * tf.ones_like(t_wall)) for side in (-1.0, 1.0)], axis=0)
        return [tf.reduce_mean(tf.square(r)) for r in (residual(t_in, x_in), start, walls)]

    moments = [(tf.Variable(tf.zeros_like(p)), tf.Variable(tf.zeros_like(p))) for p in params]
    count = tf.Variable(0, dtype=tf.int64, trainable=False)

    @tf.function(jit_compile=True)
    def train_step():
        with tf.GradientTape() as tape:
            terms = loss_terms()
            loss = tf.add_n(terms)
        k = tf.cast(count.assign_add(1), tf.float64)
        for p, g, (m, v) in zip(params, tape.gradient(loss, params), moments, strict=True):
            m.assign(0.9 * m + 0.1 * g)
            v.assign(0.999 * v + 0.001 * g**2)
            p.assign_sub(5e-3 * (m / (1 - 0.9**k)) / (tf.sqrt(v / (1 - 0.999**k)) + 1e-8))
        return tf.stack(terms)

    history = np.stack([train_step().numpy() for _ in range(STEPS)])

    # The full Hessian in (t, x) at a few points, and the residual's slope (a third derivative).
    points = tf.stack([t_in[:16], x_in[:16]], axis=1)
    with tf.GradientTape(watch_accessed_variables=False) as outer:
        outer.watch(points)
        with tf.GradientTape(watch_accessed_variables=False) as inner:
            inner.watch(points)
            value = u(points[:, 0], points[:, 1])
        slope = inner.gradient(value, points)
    hessian = outer.batch_jacobian(slope, points)
    t, x = tf.unstack(points, axis=1)
    with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as acc:
        r = residual(t, x)

    return {
        "loss_terms": history,
        "solution": u(tf.fill([48], tf.constant(0.5, tf.float64)), x0).numpy(),
        "hessian": hessian.numpy(),
        "residual": r.numpy(),
        "residual_slope": acc.jvp(r).numpy(),
        "first_layer": u.layers[0].w.numpy(),
        "steps": count.numpy(),
    }
