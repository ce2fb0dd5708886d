"""A quick slice of the trials in clipping.py."""

import pytest

from fuzz import clipping


@pytest.mark.parametrize("seed", range(15))
def test_trial(seed):
    clipping.trial(seed)
