"""Reference models, and files of weights."""

from tapeflow.layers.weights import load_weights, save_weights
from tapeflow.models.resnet import ResNet50

__all__ = ["ResNet50", "load_weights", "save_weights"]
