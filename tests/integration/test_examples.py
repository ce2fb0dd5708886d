"""The examples of higher derivatives run, reach their results and draw their figures."""

import runpy
from pathlib import Path

import numpy as np
import pytest

image = pytest.importorskip("matplotlib.image")
pytest.importorskip("sklearn")


@pytest.fixture
def run(tmp_path):
    def run_example(name):
        main = runpy.run_path(str(Path(__file__).parents[2] / "examples" / name))["main"]
        result = main(tmp_path / "figure.png")
        assert image.imread(tmp_path / "figure.png").std() > 0
        return result

    return run_example


def test_private_training_learns_and_pays_for_its_noise(run):
    accuracy = run("private_digits.py")
    assert accuracy[2.0] > 0.8 and accuracy[0.0] > accuracy[8.0]


def test_the_physics_informed_network_finds_the_known_solution(run):
    assert run("poisson_pinn.py") < 0.01


def test_tuned_penalties_find_the_best_of_a_grid_and_then_the_useful_features(run):
    losses = run("tuned_penalties.py")
    assert losses["one penalty"] <= losses["grid"] + 1e-6
    assert losses["test, one for each feature"] < 0.8 * losses["test, one penalty"]


def test_the_spectrum_ends_at_the_top_eigenvalue_and_is_mostly_flat(run):
    top, density = run("hessian_spectrum.py")
    np.testing.assert_allclose(density.nodes.max(), top[0], rtol=1e-3)
    assert density.weights[np.abs(density.nodes) < top[-1] / 2].sum() > 0.9


def test_newtons_method_converges_quadratically_to_the_known_peak(run):
    u, errors = run("bratu_newton.py")
    assert len(errors) <= 7 and errors[-1] < 1e-9
    assert abs(u.max() - 0.7971) < 1e-3
