"""DP-SGD on the digits: a small conv net with per-example gradient clipping."""

import numpy as np
from sklearn.datasets import load_digits

BATCH, STEPS, CLIP, NOISE_MULTIPLIER, RATE = 64, 10, 4.0, 0.5, 0.2


def run(tf):
    rng = np.random.default_rng(0)
    digits = load_digits()
    images = (digits.images[..., None] / 16.0 - 0.3).astype(np.float32)
    labels = digits.target.astype(np.int64)

    def he(*shape):
        return tf.Variable(
            rng.normal(size=shape) * np.sqrt(2 / np.prod(shape[:-1])), dtype=tf.float32
        )

    class ConvNet(tf.Module):
        def __init__(self):
            super().__init__(name="convnet")
            self.k1, self.b1 = he(3, 3, 1, 8), tf.Variable(tf.zeros([8]))
            self.k2, self.b2 = he(3, 3, 8, 12), tf.Variable(tf.zeros([12]))
            self.w, self.b = he(48, 10), tf.Variable(tf.zeros([10]))

        def __call__(self, x):
            h = tf.tanh(
                tf.nn.bias_add(tf.nn.conv2d(x, self.k1, strides=1, padding="SAME"), self.b1)
            )
            h = tf.nn.max_pool2d(h, ksize=2, strides=2, padding="VALID")
            h = tf.nn.elu(tf.nn.conv2d(h, self.k2, strides=1, padding="SAME") + self.b2)
            h = tf.nn.avg_pool2d(h, ksize=2, strides=2, padding="VALID")
            return tf.reshape(h, [tf.shape(h)[0], -1]) @ self.w + self.b

    model = ConvNet()
    params = model.trainable_variables

    def clipped_gradient(example):
        x, y = example
        with tf.GradientTape() as tape:
            logits = model(x[tf.newaxis])
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(
                labels=y[tf.newaxis], logits=logits
            )[0]
        clipped, norm = tf.clip_by_global_norm(tape.gradient(loss, params), CLIP)
        return loss, norm, clipped

    @tf.function
    def private_step(x, y, noise):
        losses, norms, grads = tf.vectorized_map(clipped_gradient, (x, y))
        for p, g, z in zip(params, grads, noise, strict=True):
            p.assign_sub(RATE * (tf.reduce_sum(g, axis=0) + NOISE_MULTIPLIER * CLIP * z) / BATCH)
        return tf.reduce_mean(losses), norms

    losses, norms = [], []
    for _ in range(STEPS):
        batch = rng.choice(1500, BATCH, replace=False)
        noise = [tf.constant(rng.normal(size=p.shape.as_list()), tf.float32) for p in params]
        loss, norm = private_step(tf.constant(images[batch]), tf.constant(labels[batch]), noise)
        losses.append(loss)
        norms.append(norm)

    # Gradient variance across held-out examples, from the Jacobian of the loss vector.
    x, y = images[1500:1516], labels[1500:1516]
    with tf.GradientTape() as tape:
        logits = model(x)
        per_example = tf.nn.softmax_cross_entropy_with_logits(tf.one_hot(y, 10), logits)
    variance = tf.math.reduce_variance(tape.jacobian(per_example, model.k1), axis=0)

    norms = tf.stack(norms)
    return {
        "losses": tf.stack(losses).numpy(),
        "gradient_norms": norms.numpy(),
        "clipped_fraction": tf.reduce_mean(tf.cast(norms > CLIP, tf.float32)).numpy(),
        "first_kernel": model.k1.numpy(),
        "readout": model.w.numpy(),
        "test_logits": logits.numpy(),
        "predictions": tf.argmax(logits, axis=1).numpy(),
        "gradient_variance": variance.numpy(),
    }
