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


@pytest.fixture(params=["XLA_CPU", "GPU"])
def device(request):
    """The name of each of XLA's devices that this machine has."""
    import tapeflow as tf

    if not tf.config.list_physical_devices(request.param):
        pytest.skip(f"this machine has no {request.param} device")
    return f"/job:localhost/replica:0/task:0/device:{request.param}:0"
