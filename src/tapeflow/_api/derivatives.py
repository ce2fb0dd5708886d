"""Derivatives, vectorization and control flow."""

from tapeflow.transforms.tape import GradientTape, UnconnectedGradients
from tapeflow.transforms.vectorized import vectorized_map

__all__ = ["GradientTape", "UnconnectedGradients", "vectorized_map"]
