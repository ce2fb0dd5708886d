# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.layers.base import Layer as Layer
from tapeflow.layers.basic import Dense as Dense
from tapeflow.layers.basic import Dropout as Dropout
from tapeflow.layers.basic import Embedding as Embedding
from tapeflow.layers.basic import Flatten as Flatten
from tapeflow.layers.basic import Sequential as Sequential
from tapeflow.layers.normalization import BatchNormalization as BatchNormalization
from tapeflow.layers.normalization import LayerNormalization as LayerNormalization
from tapeflow.layers.recurrent import GRUCell as GRUCell
from tapeflow.layers.recurrent import LSTMCell as LSTMCell
from tapeflow.layers.spatial import AveragePooling2D as AveragePooling2D
from tapeflow.layers.spatial import Conv2D as Conv2D
from tapeflow.layers.spatial import GlobalAveragePooling2D as GlobalAveragePooling2D
from tapeflow.layers.spatial import MaxPooling2D as MaxPooling2D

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
