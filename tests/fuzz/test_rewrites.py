"""A quick slice of the trials in rewrites.py."""

import pytest

from fuzz import rewrites


@pytest.mark.parametrize("seed", range(39))
def test_trial(seed):
    rewrites.trial(seed)


@pytest.mark.parametrize("seed", range(39, 52))
def test_trial_on_xla(seed):
    pytest.importorskip("jaxlib", reason="needs the xla extra")
    rewrites.trial(seed, backend="xla")
