# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from typing import Any
from keras_tapeflow.namespace import *

def __getattr__(name: str) -> Any: ...
