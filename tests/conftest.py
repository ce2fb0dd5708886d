"""Settings for the whole suite."""

import os

import pytest

os.environ.setdefault("TAPEFLOW_VERIFY", "1")  # Before tapeflow is imported.


@pytest.fixture(autouse=True)
def forget_the_seed():
    """So that what a test draws does not depend on which tests ran before it."""
    import tapeflow as tf

    yield
    tf.random.set_seed(None)
