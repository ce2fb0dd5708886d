"""A slice of the fuzzer of spectra."""

import pytest

from fuzz import spectra


@pytest.mark.parametrize("seed", [*range(12), 229365649])
def test_solvers_agree_with_dense_ones(seed):
    spectra.trial(seed)
