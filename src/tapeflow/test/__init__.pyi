# Written by `make stubs` from _src/exports/table.py. Do not edit.
# ruff: noqa
# fmt: off

from tapeflow.test import experimental as experimental
from tapeflow.test.benchmark import Benchmark as Benchmark
from tapeflow.test.benchmark import main as main
from tapeflow.test.case import TestCase as TestCase
from tapeflow.test.checks import compute_gradient as compute_gradient
from tapeflow.test.checks import gpu_device_name as gpu_device_name
from tapeflow.test.checks import is_gpu_available as is_gpu_available

__all__ = [
    "Benchmark",
    "TestCase",
    "compute_gradient",
    "experimental",
    "gpu_device_name",
    "is_gpu_available",
    "main",
]
