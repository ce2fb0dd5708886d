"""Newton's method with a sparse Jacobian, for -Δu = λ exp(u) on the unit square.

This is Bratu's problem, with u = 0 on the edge. Only the residual is written down: the pattern of
its Jacobian is detected, and a handful of products give all its entries.

    python examples/bratu_newton.py [FIGURE.png]
"""

import sys

import numpy as np
import scipy.sparse.linalg
from matplotlib.figure import Figure

import tapeflow as tf

SIDE = 99  # Inner points of the grid. The middle one lies at the centre.
STRENGTH = 6.0  # λ. There is no solution above 6.81.


def residual(u):
    p = tf.pad(u, [[1, 1], [1, 1]])
    neighbours = p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]
    return (neighbours - 4 * u) * (u.shape[0] + 1) ** 2 + STRENGTH * tf.exp(u)


def main(path="bratu_newton.png"):
    jacobian = tf.func.sparse_jacobian(residual, flat=True)
    linearize = tf.function(lambda u: (residual(u), jacobian(u)))
    u, errors = np.zeros((SIDE, SIDE)), []
    print(jacobian.pattern(u))
    for step in range(10):
        r, matrix = linearize(u)
        errors.append(np.abs(r).max())
        print(f"step {step}: largest residual {errors[-1]:.1e}")
        if errors[-1] < 1e-9:
            break
        change = scipy.sparse.linalg.spsolve(tf.sparse.to_scipy(matrix).tocsc(), np.ravel(r))
        u -= change.reshape(u.shape)

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    jacobian.pattern(np.zeros((8, 8))).plot(left).set_xlabel("The Jacobian on an 8 by 8 grid")
    middle.semilogy(errors, "o-")
    middle.set(title="Largest residual", xlabel="Newton step")
    figure.colorbar(right.imshow(u, extent=(0, 1, 0, 1)))
    right.set_title(f"Solution, with {u.size:,} unknowns")
    figure.savefig(path)
    return u, errors


if __name__ == "__main__":
    main(*sys.argv[1:])
