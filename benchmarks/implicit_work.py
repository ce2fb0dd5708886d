"""Gradients of roots and losses on a sixth derivative, as problems for curvature.py.

A problem's functions take the array library first, so that every contender runs the same formulas.
Optimistix runs with its default dense solver and with GMRES, and is to be judged by the quicker.
"""

import functools
import itertools
from types import SimpleNamespace

import numpy as np

RTOL, ORDER = 1e-8, 6


def equilibrium(small):
    """A deep equilibrium layer of width 256, differentiated in its weights."""
    rng, size = np.random.default_rng(0), 8 if small else 256
    drive = rng.normal(size=size)

    def residual(xp, x, weights):
        return xp.tanh(xp.einsum("ij,j->i", weights, x) + drive) - x

    weights = 0.8 * rng.normal(size=(size, size)) / size**0.5
    return SimpleNamespace(residual=residual, guess=np.zeros(size), theta=weights, mapped=False)


def reaction(small):
    """Bratu's equation on a grid of 32 by 32, differentiated in its coefficient at each point."""
    side = 4 if small else 32

    def residual(xp, u, rate):
        wide = xp.pad(u, [[1, 1], [1, 1]])
        around = wide[2:, 1:-1] + wide[:-2, 1:-1] + wide[1:-1, 2:] + wide[1:-1, :-2]
        return around - 4 * u + rate * xp.exp(u) / (side + 1) ** 2

    rate = np.random.default_rng(0).uniform(2, 4, (side, side))
    return SimpleNamespace(residual=residual, guess=np.zeros_like(rate), theta=rate, mapped=False)


def small_systems(small):
    """1,024 systems of 4 equations under a map."""

    def residual(xp, x, matrix):
        return x + x * x * x + xp.sin(xp.einsum("ij,j->i", matrix, x)) - 1

    matrices = np.random.default_rng(0).normal(size=(8 if small else 1024, 4, 4)) / 8
    return SimpleNamespace(residual=residual, guess=np.zeros(4), theta=matrices, mapped=True)


def tapeflow_root(problem):
    import tapeflow as tf

    def loss(theta):
        x = tf.func.root(lambda x: problem.residual(tf, x, theta), problem.guess, rtol=RTOL)
        return tf.reduce_sum(x * x)

    both = tf.func.value_and_grad(loss)
    compiled = tf.function(tf.func.vmap(both) if problem.mapped else both)
    return functools.partial(compiled, tf.constant(problem.theta))


def optimistix_root(is_dense, problem):
    import jax

    jax.config.update("jax_enable_x64", True)
    import lineax
    import optimistix

    def linear(rtol):
        return lineax.AutoLinearSolver(True) if is_dense else lineax.GMRES(rtol, 1e-12)

    def loss(theta):
        newton = optimistix.Newton(RTOL, RTOL, linear_solver=linear(1e-3))
        residual = functools.partial(problem.residual, jax.numpy)
        adjoint = optimistix.ImplicitAdjoint(linear(RTOL))
        x = optimistix.root_find(residual, newton, problem.guess, theta, adjoint=adjoint).value
        return (x * x).sum()

    both = jax.value_and_grad(loss)
    compiled = jax.jit(jax.vmap(both) if problem.mapped else both)
    theta = jax.device_put(problem.theta)
    return lambda: jax.block_until_ready(compiled(theta))


def network(small):
    """Three tanh layers of width 64, on 1,024 points of a line."""
    rng, sizes = np.random.default_rng(0), (1, 64, 64, 64, 1)
    params = [
        (rng.normal(size=s) / s[0] ** 0.5 / 2, 0.1 * rng.normal(size=s[1]))
        for s in itertools.pairwise(sizes)
    ]
    points = rng.uniform(-1, 1, (8 if small else 1024, 1)).astype(np.float32)
    return SimpleNamespace(params=[x.astype(np.float32) for p in params for x in p], x=points)


def _sixth_derivative_loss(xp, jet, mean, params, x):
    def model(h):
        for w, b in zip(params[:-2:2], params[1:-2:2], strict=True):
            h = xp.tanh(h @ w + b)
        return h @ params[-2] + params[-1]

    value, terms = jet(model, (x,), ([xp.ones_like(x), *[xp.zeros_like(x)] * (ORDER - 1)],))
    return mean((terms[-1] + value - xp.sin(x)) ** 2)


def tapeflow_jet(problem):
    import tapeflow as tf

    loss = functools.partial(_sixth_derivative_loss, tf, tf.func.jet, tf.reduce_mean)
    compiled = tf.function(tf.func.value_and_grad(loss))
    params, x = [tf.constant(p) for p in problem.params], tf.constant(problem.x)
    return lambda: tf.nest.flatten(compiled(params, x))


def jax_jet(problem):
    import jax
    from jax.experimental.jet import jet

    loss = functools.partial(_sixth_derivative_loss, jax.numpy, jet, jax.numpy.mean)
    compiled = jax.jit(jax.value_and_grad(loss))
    arguments = jax.device_put((problem.params, problem.x))
    return lambda: jax.tree.leaves(jax.block_until_ready(compiled(*arguments)))


CONTENDERS = {
    "tapeflow root": (None, tapeflow_root),
    "optimistix dense": ("optimistix", functools.partial(optimistix_root, True)),
    "optimistix gmres": ("optimistix", functools.partial(optimistix_root, False)),
    "tapeflow jet": (None, tapeflow_jet),
    "jax jet": ("jax", jax_jet),
}
_ROOTS, _JETS = list(CONTENDERS)[:3], list(CONTENDERS)[3:]
CASES = {
    "root_equilibrium": (equilibrium, _ROOTS),
    "root_reaction": (reaction, _ROOTS),
    "root_small_systems": (small_systems, _ROOTS),
    "jet_sixth": (network, _JETS),
}
