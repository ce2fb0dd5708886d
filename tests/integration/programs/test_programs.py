"""Ordinary TensorFlow programs, against the results that TensorFlow 2.21 gave for them.

Each NAME.py defines `run(tf)`, which returns a dict of arrays, and NAME.npz holds the results.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tapeflow as tf

RECORDED = sorted(Path(__file__).parent.glob("*.npz"))


@pytest.mark.parametrize("recorded", RECORDED, ids=lambda path: path.stem)
def test_a_program_gives_tensorflows_results(recorded):
    results = runpy.run_path(str(recorded.with_suffix(".py")))["run"](tf)
    with np.load(recorded) as expected:
        assert results.keys() == expected.keys()
        for name, want in expected.items():
            margin = 1e-4 * np.abs(want).max(initial=0)
            np.testing.assert_allclose(results[name], want, 1e-3, margin, err_msg=name, strict=True)
