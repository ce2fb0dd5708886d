"""Classifies scikit-learn's two sample photos with the published ResNet-50, and finds the largest
eigenvalue of the loss's Hessian in all 25 million weights, by Lanczos iteration.

Needs the extras `examples` and `hub`, and downloads 100 MB on its first run.
"""

import argparse

import numpy as np
from PIL import Image, ImageOps
from scipy.linalg import eigh_tridiagonal
from sklearn.datasets import load_sample_images

import tapeflow as tf

MEAN, STDDEV = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def sample_photos(size):
    photos = [ImageOps.fit(Image.fromarray(x), (size, size)) for x in load_sample_images().images]
    return (np.float32(photos) / 255 - MEAN) / STDDEV


def dot(xs, ys):
    return tf.add_n([tf.reduce_sum(x * y) for x, y in zip(xs, ys, strict=True)])


def normalized(xs):
    norm = tf.sqrt(dot(xs, xs))
    return [x / norm for x in xs], norm


@tf.function
def lanczos_step(model, images, labels, vector, previous, beta):
    weights = model.trainable_variables
    with tf.autodiff.ForwardAccumulator(weights, vector) as accumulator:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model(images))
            loss = tf.reduce_mean(losses)
        gradient = tape.gradient(loss, weights)
    product = accumulator.jvp(gradient)
    alpha = dot(product, vector)
    rest = [y - alpha * v - beta * u for y, v, u in zip(product, vector, previous, strict=True)]
    return alpha, *normalized(rest)


def top_eigenvalue(model, images, labels, steps, tolerance=1e-3):
    """Stops once the residual shows that an eigenvalue is within `tolerance` of the estimate."""
    tf.random.set_seed(0)
    vector, _ = tf.function(normalized)(
        [tf.random.normal(w.shape) for w in model.trainable_variables]
    )
    previous, beta, alphas, betas = vector, tf.constant(0.0), [], []
    for step in range(1, steps + 1):
        alpha, following, beta = lanczos_step(model, images, labels, vector, previous, beta)
        previous, vector = vector, following
        alphas.append(float(alpha))
        values, vectors = eigh_tridiagonal(alphas, betas)
        betas.append(float(beta))
        residual = betas[-1] * abs(vectors[-1, -1])
        print(f"step {step:2}: {values[-1]:10.2f}, residual {residual:.3g}", flush=True)
        if residual <= tolerance * abs(values[-1]):
            break
    return values[-1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="microsoft/resnet-50", help="a file or a hub id")
    parser.add_argument("--size", type=int, default=224, help="the side of the images")
    parser.add_argument("--steps", type=int, default=30, help="the most products to take")
    options = parser.parse_args()
    model = tf.models.ResNet50.from_pretrained(options.weights)
    images = tf.constant(sample_photos(options.size))
    labels = tf.argmax(tf.function(model)(images), 1)
    print("ImageNet classes:", labels.numpy())
    print(f"top eigenvalue: {top_eigenvalue(model, images, labels, options.steps):.2f}")


if __name__ == "__main__":
    main()
