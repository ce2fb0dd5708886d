"""A seeded slice of the random Python programs."""

import pytest

from fuzz.python_programs import trial


@pytest.mark.parametrize("seed", [1, 3, 4, 5, 7, 9, 55775800, 685528505])
def test_a_traced_program_does_what_it_does_eagerly(seed):
    trial(seed)
