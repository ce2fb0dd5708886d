# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.data import experimental as experimental
from tapeflow.data.dataset import Dataset as Dataset
from tapeflow.data.dataset import DatasetSpec as DatasetSpec
from tapeflow.data.iterators import Iterator as Iterator
from tapeflow.data.iterators import IteratorSpec as IteratorSpec
from tapeflow.data.iterators import NumpyIterator as NumpyIterator
from tapeflow.data.nodes import AUTOTUNE as AUTOTUNE
from tapeflow.data.nodes import INFINITE_CARDINALITY as INFINITE_CARDINALITY
from tapeflow.data.nodes import UNKNOWN_CARDINALITY as UNKNOWN_CARDINALITY
from tapeflow.data.options import Options as Options
from tapeflow.data.text import TextLineDataset as TextLineDataset

__all__ = [
    "AUTOTUNE",
    "Dataset",
    "DatasetSpec",
    "INFINITE_CARDINALITY",
    "Iterator",
    "IteratorSpec",
    "NumpyIterator",
    "Options",
    "TextLineDataset",
    "UNKNOWN_CARDINALITY",
    "experimental",
]
