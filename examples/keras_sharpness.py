"""Loads a pretrained ResNet-18 with KerasHub, takes the gradient of each photo's loss, and finds
the largest eigenvalue of the loss's Hessian in all 11.7 million weights.

Needs KerasHub (see docs/keras.md), scikit-learn and Pillow, and downloads 47 MB on its first run.
The extra `examples` does not serve, as its `tokenizers` is too new for KerasHub.
"""

import argparse

import numpy as np
from sklearn.datasets import load_sample_images

import tapeflow as tf
from tapeflow import curvature, func, keras


def loss(model, batch):
    images, labels = batch
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True)(labels, model(images))


def example_loss(model, example):
    return loss(model, [part[None] for part in example])


def analyze(model, images):
    """Returns each photo's gradient and the top eigenvalue, with the predictions as the labels."""
    labels = tf.argmax(tf.function(model)(images), 1)
    gradients = func.per_example_gradients(example_loss, model, (images, labels))
    for index, label in enumerate(labels):
        norm = tf.linalg.global_norm([g[index] for g in gradients])
        print(f"photo {index}: class {int(label)}, gradient norm {float(norm):.2f}")
    (top,), _ = curvature.Hessian(loss, model, [(images, labels)]).eigh(1, tol=1e-3)
    print(f"top eigenvalue: {float(top):.1f}")
    return gradients, top


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="hf://timm/resnet18.a1_in1k")
    options = parser.parse_args()

    import keras_hub  # Only now, since it has to find Keras on tapeflow.

    model = keras_hub.models.ImageClassifier.from_preset(options.preset)
    analyze(model, model.preprocessor(np.stack(load_sample_images().images)))


if __name__ == "__main__":
    main()
