"""A pytest plugin that runs the programs of the XLA back end on another of XLA's devices.

PYTHONPATH=tests pytest -p support.on_device --device=GPU tests/backends/test_xla.py
"""

import pytest


def pytest_addoption(parser):
    parser.addoption("--device", default="GPU", help="the kind of device, which must exist")
    parser.addoption("--shard", default="1/1", help="I/N takes every Nth test, from the Ith")


def pytest_collection_modifyitems(config, items):
    number, count = map(int, config.getoption("shard").split("/"))
    items[:] = items[number - 1 :: count]


@pytest.fixture(autouse=True, scope="session")
def xla_on_the_device(pytestconfig):
    from tapeflow._src.backends.xla.programs import XlaProgram
    from tapeflow._src.runtime.devices import CPU, CallPlan, find_device
    from tapeflow._src.wiring.backends import BACKENDS

    device = find_device(pytestconfig.getoption("device")).started()
    BACKENDS["xla"] = lambda graph: XlaProgram(graph, device, CPU, CallPlan())
