"""Second-order MAML on sinusoids, with one learned inner learning rate for each tensor."""

import numpy as np

TASKS, SHOTS, INNER_STEPS, META_STEPS = 6, 10, 2, 6


def run(tf):
    rng = np.random.default_rng(3)
    sizes = {"in": (1, 24), "mid": (24, 24), "out": (24, 1)}
    theta = {
        name: {
            "w": tf.Variable(rng.normal(size=(m, n)) / np.sqrt(m), dtype=tf.float32),
            "b": tf.Variable(0.1 * rng.normal(size=n), dtype=tf.float32),
        }
        for name, (m, n) in sizes.items()
    }
    log_rates = tf.nest.map_structure(lambda _: tf.Variable(-4.0), theta)
    meta_params = tf.nest.flatten([theta, log_rates])

    def sample_tasks():
        x = rng.uniform(-3, 3, size=(TASKS, 2 * SHOTS, 1))
        y = rng.uniform(0.5, 2, size=(TASKS, 1, 1)) * np.sin(
            x + rng.uniform(0, np.pi, size=(TASKS, 1, 1))
        )
        return tf.convert_to_tensor(x, tf.float32), tf.convert_to_tensor(y, tf.float32)

    def loss_fn(p, x, y):
        h = tf.nn.silu(x @ p["in"]["w"] + p["in"]["b"])
        h = tf.nn.tanh(h @ p["mid"]["w"] + p["mid"]["b"])
        return tf.reduce_mean(tf.math.squared_difference(h @ p["out"]["w"] + p["out"]["b"], y))

    def query_loss(x, y, second_order):
        fast = tf.nest.map_structure(tf.identity, theta)
        for _ in range(INNER_STEPS):
            with tf.GradientTape() as tape:
                tape.watch(fast)
                support_loss = loss_fn(fast, x[:SHOTS], y[:SHOTS])
            grads = tape.gradient(support_loss, fast)
            if not second_order:
                grads = tf.nest.map_structure(tf.stop_gradient, grads)
            fast = tf.nest.map_structure(lambda p, r, g: p - tf.exp(r) * g, fast, log_rates, grads)
        return loss_fn(fast, x[SHOTS:], y[SHOTS:])

    @tf.function
    def meta_step(xs, ys):
        with tf.GradientTape() as tape:
            losses = tf.map_fn(
                lambda task: query_loss(*task, second_order=True),
                (xs, ys),
                fn_output_signature=tf.float32,
            )
            loss = tf.reduce_mean(losses)
        grads = tape.gradient(loss, meta_params)
        norm = tf.linalg.global_norm(grads)
        if norm > 1.5:
            grads = [g * 1.5 / norm for g in grads]
        for p, g in zip(meta_params, grads, strict=True):
            p.assign_sub(0.05 * g)
        return losses, norm

    history = [meta_step(*sample_tasks()) for _ in range(META_STEPS)]

    # How much does the first-order approximation lose on a fresh task? Run eagerly.
    xs, ys = sample_tasks()
    meta_gradient = {}
    for second_order in (True, False):
        with tf.GradientTape() as tape:
            loss = query_loss(xs[0], ys[0], second_order)
        flat = [tf.reshape(g, [-1]) for g in tf.nest.flatten(tape.gradient(loss, theta))]
        meta_gradient[second_order] = tf.concat(flat, axis=0)
    cosine = tf.reduce_sum(
        tf.math.l2_normalize(meta_gradient[True]) * tf.math.l2_normalize(meta_gradient[False])
    )

    return {
        "query_losses": np.stack([losses.numpy() for losses, _ in history]),
        "gradient_norms": np.stack([norm.numpy() for _, norm in history]),
        "log_rate_change": (tf.stack(tf.nest.flatten(log_rates)) + 4.0).numpy(),
        "readout": theta["out"]["w"].numpy(),
        "second_order_gradient": meta_gradient[True].numpy(),
        "first_order_gradient": meta_gradient[False].numpy(),
        "cosine": cosine.numpy(),
    }
