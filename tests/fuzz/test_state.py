"""A quick slice of the programs that tests/fuzz/state.py generates."""

import pytest

from tests.fuzz import state


@pytest.mark.parametrize("seed", range(12))
def test_a_traced_program_has_the_effects_of_the_eager_one(seed):
    state.trial(seed)
