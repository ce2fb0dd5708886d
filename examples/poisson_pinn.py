"""A physics-informed network for -Δu = f on the unit square, with u = 0 on its edge.

The source f is chosen so that u = sin(πx) sin(2πy).

    python examples/poisson_pinn.py [FIGURE.png]
"""

import sys

import numpy as np
import scipy.optimize
from matplotlib.figure import Figure

import tapeflow as tf


def exact(points):
    return np.sin(np.pi * points[:, 0]) * np.sin(2 * np.pi * points[:, 1])


def solution(params, point):
    """The network at one point, times a factor that makes it vanish on the edge."""
    h = 2 * point[None] - 1
    for w, b in params[:-1]:
        h = tf.tanh(h @ w + b)
    w, b = params[-1]
    return (h @ w + b)[0, 0] * 16 * tf.reduce_prod(point * (1 - point))


def main(path="poisson_pinn.png"):
    rng = np.random.default_rng(0)
    sizes = [(2, 16), (16, 16), (16, 1)]
    start, unravel = tf.func.ravel(
        [(rng.normal(size=s) / s[0] ** 0.5, np.zeros(s[1])) for s in sizes]
    )
    points = rng.uniform(size=(400, 2))
    source = 5 * np.pi**2 * exact(points)
    laplacians = tf.func.vmap(tf.func.laplacian(solution, argnums=1), in_axes=(None, 0))

    @tf.function
    @tf.func.value_and_grad
    def residual(vector):
        return tf.reduce_mean((laplacians(unravel(vector), points) + source) ** 2)

    fit = scipy.optimize.minimize(
        lambda vector: [y.numpy() for y in residual(vector)],
        start.numpy(),
        jac=True,
        method="L-BFGS-B",
        options={"maxiter": 400},
    )
    grid = np.stack(np.meshgrid(*2 * [np.linspace(0, 1, 50)]), -1).reshape(-1, 2)
    found = tf.func.vmap(solution, in_axes=(None, 0))(unravel(fit.x), grid).numpy()
    error = np.linalg.norm(found - exact(grid)) / np.linalg.norm(exact(grid))
    print(f"relative error after {fit.nit} steps of L-BFGS: {error:.1e}")

    figure = Figure((9, 3.8), layout="tight")
    panels = {"network": found, "network - exact solution": found - exact(grid)}
    for axes, (title, values) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        image = axes.imshow(values.reshape(50, 50), "RdBu", origin="lower", extent=(0, 1, 0, 1))
        axes.set(xlabel="x", ylabel="y", title=title)
        figure.colorbar(image)
    figure.savefig(path)
    return error


if __name__ == "__main__":
    main(*sys.argv[1:])
