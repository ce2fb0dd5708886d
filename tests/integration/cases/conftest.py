"""The cases take the library as a fixture, so that they read the same for any implementation."""

import pytest

import tapeflow


@pytest.fixture
def tf():
    return tapeflow


@pytest.fixture
def parallel_for():
    return tapeflow.parallel_for
