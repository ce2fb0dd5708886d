"""A neural ODE under an adaptive Bogacki-Shampine solver: backprop, adjoint and sensitivities."""

import numpy as np

TOLERANCE, END = 1e-5, 1.5


def run(tf):
    rng = np.random.default_rng(4)
    params = [tf.Variable(0.5 * rng.normal(size=shape)) for shape in [(2, 12), (12,), (12, 2)]]
    y0 = tf.constant(rng.normal(size=(5, 2)))
    target = 0.7 * y0 @ np.array([[0.0, 1.0], [-1.0, 0.0]])

    def field(y):
        w1, b1, w2 = params
        return tf.tanh(y @ w1 + b1) @ w2 - 0.1 * y

    def integrate(f, y):
        def attempt(t, h, y, steps):
            h = tf.minimum(h, END - t)
            k1 = f(y)
            k2 = f(y + h / 2 * k1)
            k3 = f(y + 3 * h / 4 * k2)
            proposal = y + h * (2 * k1 + 3 * k2 + 4 * k3) / 9
            gap = h * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * f(proposal)) / 72
            ratio = tf.stop_gradient(tf.reduce_max(tf.abs(gap) / (TOLERANCE * (1 + tf.abs(y)))))
            t, y = tf.cond(ratio <= 1, lambda: (t + h, proposal), lambda: (t, y))
            return t, h * tf.clip_by_value(0.9 * ratio ** (-1 / 3), 0.2, 5.0), y, steps + 1

        start = (tf.zeros([], tf.float64), tf.constant(0.5, tf.float64), y, 0)
        _, _, y, steps = tf.while_loop(
            lambda t, *_: t < END - 1e-12, attempt, start, maximum_iterations=500
        )
        return y, steps

    @tf.custom_gradient
    def solve_with_adjoint(y):
        y_end, _ = integrate(field, y)

        def backward(cotangent, variables=None):
            like = [y_end, cotangent] + [tf.zeros_like(v) for v in variables]

            def pack(parts):
                return tf.concat([tf.reshape(p, [-1]) for p in parts], axis=0)

            def unpack(z):
                parts = tf.split(z, [p.shape.num_elements() for p in like])
                return [tf.reshape(part, p.shape) for part, p in zip(parts, like, strict=True)]

            def reversed_field(z):
                state, adjoint = unpack(z)[:2]
                with tf.GradientTape() as tape:
                    tape.watch(state)
                    velocity = field(state)
                return pack([-velocity] + tape.gradient(velocity, [state, *variables], adjoint))

            _, y_grad, *variable_grads = unpack(integrate(reversed_field, pack(like))[0])
            return y_grad, variable_grads

        return y_end, backward

    @tf.function
    def train_step():
        with tf.GradientTape() as tape:
            y, steps = integrate(field, y0)
            loss = tf.reduce_mean((y - target) ** 2)
        for p, g in zip(params, tape.gradient(loss, params), strict=True):
            p.assign_sub(0.02 * g)
        return loss, steps

    @tf.function
    def flow_jacobian(y):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(y)
            y_end, _ = integrate(field, y)
            columns = [y_end[:, i] for i in range(2)]
        return tf.stack([tape.gradient(c, y) for c in columns], axis=1)

    losses, steps = zip(*[train_step() for _ in range(5)], strict=True)
    jacobian = flow_jacobian(y0)
    with tf.GradientTape() as tape:
        tape.watch(y0)
        loss = tf.reduce_mean((solve_with_adjoint(y0) - target) ** 2)
    y0_gradient, w1_gradient = tape.gradient(loss, [y0, params[0]])
    with tf.autodiff.ForwardAccumulator(params[1], tf.ones([12], tf.float64)) as acc:
        y_end, _ = integrate(field, y0)

    return {
        "losses": tf.stack(losses).numpy(),
        "solver_steps": tf.stack(steps).numpy(),
        "final_state": y_end.numpy(),
        "flow_jacobian": jacobian.numpy(),
        "volume_change": tf.linalg.det(jacobian).numpy(),
        "adjoint_y0": y0_gradient.numpy(),
        "adjoint_w1": w1_gradient.numpy(),
        "bias_sensitivity": acc.jvp(y_end).numpy(),
    }
