"""Neural network layers, which make their weights when they first see an input."""

from tapeflow.layers.base import Layer
from tapeflow.layers.basic import Dense, Dropout, Embedding, Flatten, Sequential
from tapeflow.layers.normalization import BatchNormalization, LayerNormalization
from tapeflow.layers.recurrent import GRUCell, LSTMCell
from tapeflow.layers.spatial import AveragePooling2D, Conv2D, GlobalAveragePooling2D, MaxPooling2D

__all__ = [
    "AveragePooling2D",
    "BatchNormalization",
    "Conv2D",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GRUCell",
    "GlobalAveragePooling2D",
    "LSTMCell",
    "Layer",
    "LayerNormalization",
    "MaxPooling2D",
    "Sequential",
]
