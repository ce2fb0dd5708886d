"""Help with tests and benchmarks."""

from tapeflow.test import experimental
from tapeflow.test.benchmark import Benchmark, main
from tapeflow.test.case import TestCase
from tapeflow.test.checks import compute_gradient, is_gpu_available

__all__ = ["Benchmark", "TestCase", "compute_gradient", "experimental", "is_gpu_available", "main"]
