# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow._src.util.logs import DEBUG as DEBUG
from tapeflow._src.util.logs import ERROR as ERROR
from tapeflow._src.util.logs import FATAL as FATAL
from tapeflow._src.util.logs import INFO as INFO
from tapeflow._src.util.logs import WARN as WARN
from tapeflow._src.util.logs import get_verbosity as get_verbosity
from tapeflow._src.util.logs import set_verbosity as set_verbosity

__all__ = [
    "DEBUG",
    "ERROR",
    "FATAL",
    "INFO",
    "WARN",
    "get_verbosity",
    "set_verbosity",
]
