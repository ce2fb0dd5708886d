"""A quick slice of the trials in rewrites.py."""

import pytest

from fuzz import rewrites


@pytest.mark.parametrize("seed", range(39))
def test_trial(seed):
    rewrites.trial(seed)
