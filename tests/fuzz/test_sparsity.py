"""A slice of the fuzzer of sparse derivatives."""

import pytest

from fuzz import sparsity


@pytest.mark.filterwarnings("ignore:the derivative of")
@pytest.mark.parametrize("seed", range(8))
def test_no_entry_lies_outside_the_pattern(seed):
    sparsity.trial(seed)
