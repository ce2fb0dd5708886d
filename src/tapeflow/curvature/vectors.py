"""Arithmetic on long NumPy vectors that holds at any scale. A block has a vector in each row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg

# From a block to its rows' products with a symmetric matrix, in float64.
Multiply = Callable[[np.ndarray], np.ndarray]
_CHUNK = 1 << 14  # Columns at a time, where a copy of a whole block would double the memory.


def norm(vector: np.ndarray) -> float:
    """The Euclidean length, by BLAS, whose squares neither overflow nor underflow."""
    return float(scipy.linalg.norm(vector, check_finite=False))


def binary_scale(vector: np.ndarray) -> float:
    """A power of two near the length, by which the vector can be divided without rounding."""
    return math.ldexp(0.5, math.frexp(min(norm(vector), 1e308))[1])


def rounding_allowance(precision: float) -> float:
    """The error, relative to a matrix's norm, that a product may have from rounding alone.

    A product is a long computation, so this leaves it a third of the digits to lose.
    """
    return math.pow(precision, 2 / 3)


def inner_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """`a @ b.T`, summed in float64."""
    total = np.zeros((len(a), len(b)))
    for start in range(0, a.shape[1], _CHUNK):
        columns = slice(start, start + _CHUNK)
        total += a[:, columns].astype(np.float64) @ b[:, columns].T
    return total


def along_fixed_direction(block: np.ndarray) -> np.ndarray:
    """Each row's product with one random vector, which is never whole in memory."""
    random, total = np.random.default_rng(0), np.zeros(len(block))
    for start in range(0, block.shape[1], _CHUNK):
        part = block[:, start : start + _CHUNK]
        total += part @ random.standard_normal(part.shape[1], np.float32)
    return total


def combine_in_place(block: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Overwrites the first rows with `weights.T @ block`, and returns those rows."""
    used, count = weights.shape
    for start in range(0, block.shape[1], _CHUNK):
        columns = slice(start, start + _CHUNK)
        block[:count, columns] = weights.T @ block[:used, columns]
    return block[:count]


class Split(NamedTuple):
    """A vector as `coefficients @ basis + length * direction`."""

    coefficients: np.ndarray
    length: float
    direction: np.ndarray | None  # A unit vector, or None if nothing lies outside the basis.


def split(vector: np.ndarray, basis: np.ndarray, *excluded: np.ndarray) -> Split:
    """Splits a vector along orthonormal rows. Its parts along those of `excluded` are dropped."""
    coefficients, length = np.zeros(len(basis)), norm(vector)
    if not length:
        return Split(coefficients, 0.0, None)
    rest = (vector / length).astype(basis.dtype, copy=False)
    # What is left after cancellation is not orthogonal, so repeat until little cancels.
    for attempt in range(4):
        for block in filter(len, excluded):
            rest -= (block @ rest) @ block
        along = basis @ rest
        rest -= along @ basis
        coefficients += length * along.astype(np.float64)
        left = norm(rest)
        if left < np.finfo(basis.dtype).tiny:
            break
        length *= left
        rest /= left
        if attempt and left > 0.5:
            return Split(coefficients, length, rest)
    return Split(coefficients, 0.0, None)
