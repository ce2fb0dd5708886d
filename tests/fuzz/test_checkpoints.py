"""A quick slice of the trials in checkpoints.py."""

import pytest

from fuzz import checkpoints


@pytest.mark.parametrize("seed", range(40))
def test_a_restored_run_goes_on_as_if_it_had_not_stopped(seed):
    checkpoints.trial(seed)
