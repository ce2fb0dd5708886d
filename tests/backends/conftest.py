"""Fixtures for the tests of back ends."""

import pytest

from tapeflow._src.backends.cpu.instructions import HostCall


@pytest.fixture
def forbid_references(monkeypatch):
    """Fails a test if a program calls a NumPy reference."""

    def fail(call, *_):
        raise AssertionError(f"{call} ran in Python")

    monkeypatch.setattr(HostCall, "__call__", fail)
