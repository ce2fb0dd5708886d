# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.layers.weights import load_weights as load_weights
from tapeflow.layers.weights import save_weights as save_weights
from tapeflow.models.resnet import ResNet50 as ResNet50

__all__ = [
    "ResNet50",
    "load_weights",
    "save_weights",
]
