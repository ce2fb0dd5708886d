"""A quick slice of the trials in clipping.py."""

import pytest

from fuzz import clipping


@pytest.mark.parametrize("seed", range(15))
def test_trial(seed):
    clipping.trial(seed)


@pytest.mark.parametrize("seed", range(15, 20))
def test_trial_on_xla(seed):
    pytest.importorskip("jaxlib", reason="needs the xla extra")
    clipping.trial(seed, backend="xla")
