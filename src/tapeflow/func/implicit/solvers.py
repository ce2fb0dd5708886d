"""`linear_solve`, `root` and `fixed_point`."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import tapeflow as tf
from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.tracing import Traced, compiled, trace_function
from tapeflow._src.ir.interpreter import replay
from tapeflow._src.ir.trace import recording, with_autograph
from tapeflow._src.primitives.elementwise import stop_gradient
from tapeflow._src.state.nests import TensorNest
from tapeflow.func.derivatives import jvp, vjp
from tapeflow.func.implicit import krylov, newton
from tapeflow.func.implicit.staging import Unknowns, stage
from tapeflow.func.implicit.systems import System
from tapeflow.func.parameters import mapped

Function = Callable[[Any], TensorNest]  # From a nest to one like it.
Solver = Callable[[Function, Any], TensorNest]  # From a function, and a right side or a guess.
_LEAST_SPREAD = 16  # Random products cannot tell a smaller one from none.


def _tolerance(name: str, value: float) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def _count(name: str, value: int) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be positive, not {value}")
    return int(value)


def _linear_settings(unknowns: Unknowns, rtol: float | None) -> krylov.Settings:
    precision = unknowns.precision
    if rtol is None:
        rtol, aim = precision**0.5, precision**0.75
    else:
        rtol = aim = _tolerance("rtol", rtol)
    # Within this spread of scales, the smallest equation keeps half of the digits that are asked.
    spread = max(max(rtol, precision**0.5) ** -0.5, _LEAST_SPREAD)
    return krylov.Settings(unknowns.dtype, precision, rtol, aim, spread=spread)


def _adjoint_at(function: Function, point: TensorNest) -> Function:
    return lambda v: vjp(function, point)[1](v)[0]


def _solver_traces(
    unknowns: Unknowns,
    forward: Callable[..., TensorNest],
    adjoint: Callable[..., TensorNest],
    n: int,
) -> dict[str, Traced]:
    """Traces a user's linear solver both ways now, while what it closes over is still there."""
    traces = {"solver": unknowns.trace(forward, "the solver", n)}
    with contextlib.suppress(LookupError):  # A missing derivative only matters if it is asked for.
        traces["adjoint_solver"] = unknowns.trace(adjoint, "the solver", n)
    return traces


def linear_solve(
    matvec: Function,
    b: TensorNest,
    *,
    symmetric: bool = False,
    preconditioner: Function | None = None,
    solver: Solver | None = None,
    adjoint_solver: Solver | None = None,
    rtol: float | None = None,
    maxiter: int = krylov.MAXITER,
    history: int | None = None,
) -> Any:
    """Solves `matvec(x) = b` by an iteration that needs only products with the matrix.

    A fresh product checks the answer. Its derivatives, of any order and in either mode, are solves
    too, and are checked likewise. They reach `b`, and the tensors and variables that `matvec`
    closes over. The functions are traced at every call, so use `tf.function` where speed matters.
    For several right sides use `vmap`: they share each product.

    Args:
        matvec: A linear function from a nest like `b` to another. It may not assign variables or
            draw random numbers.
        b: The right side: a real or complex tensor, or a nest of them.
        symmetric: Whether the matrix is symmetric or Hermitian, definite or not. MINRES then solves
            it, in less time and memory than the generalized conjugate residuals that serve others.
        preconditioner: A function like `matvec` that approximates its inverse. With `symmetric`, it
            must be positive definite.
        solver: A function `solver(matvec, b)` that returns `x`, in place of the iteration. It is
            traced but never differentiated, so it may call SciPy through `tf.numpy_function`.
        adjoint_solver: The same for reverse mode, where it is given the product with the conjugate
            transpose. By default it is `solver`.
        rtol: The length of the residual to reach, relative to that of `b`. By default it aims for
            the dtype's epsilon to the power 3/4, and accepts the square root. Equations on very
            different scales must also meet it with each divided by its own scale.
        maxiter: The most iterations. Each takes one product. If it allows, a system of up to 16
            real unknowns is formed from as many products, and solved by elimination.
        history: How many directions are kept without `symmetric`, at two vectors each. More of them
            solve harder systems. By default it is all up to 128 real unknowns, and 20 beyond.

    Returns:
        `x`, a nest like `b`.

    Raises:
        ConvergenceError: If the residual stays above the tolerance, `b` is not finite, or `matvec`
            turns out not to be linear. A compiled function raises it when it runs.

    Examples:
        >>> scale = tf.constant([2.0, 4.0])
        >>> with tf.GradientTape() as tape:
        ...     tape.watch(scale)
        ...     x = tf.func.linear_solve(lambda v: scale * v, tf.ones([2]))
        >>> x.numpy().round(4), tape.gradient(x, scale).numpy().round(4)
        (array([0.5 , 0.25], dtype=float32), array([-0.25  , -0.0625], dtype=float32))
    """
    if solver is None and adjoint_solver is not None:
        raise ValueError("adjoint_solver needs a solver beside it")
    if solver is not None and preconditioner is not None:
        raise ValueError("a preconditioner serves the built-in iteration, which solver replaces")
    unknowns = Unknowns(b, "b")

    def staged() -> Any:
        settings = _linear_settings(unknowns, rtol)._replace(
            maxiter=_count("maxiter", maxiter),
            symmetric=bool(symmetric),
            history=None if history is None else _count("history", history),
        )
        traces = {"function": unknowns.trace(matvec, "matvec")}
        if preconditioner is not None:
            traces["preconditioner"] = unknowns.trace(preconditioner, "the preconditioner")
        if solver is not None:
            product = unknowns.on_nests(traces["function"])
            forward, backward = map(with_autograph, (solver, adjoint_solver or solver))
            traces |= _solver_traces(
                unknowns,
                lambda v: forward(product, v),
                lambda v: backward(_adjoint_at(product, mapped(tf.zeros_like, v)), v),
                1,
            )
        return stage(unknowns, traces, functools.partial(System, "linear_solve", linear=settings))

    return compiled(staged)


def _undifferentiated(solver: Solver, f: Function, guess: Unknowns) -> Any:
    """The answer of a user's solver, whose steps no recorder sees and no derivative follows."""

    def call() -> TensorNest:
        answer = with_autograph(solver)(with_autograph(f), guess.value)
        return guess.structure.unflatten(guess.conform(answer, "the solver"))

    if not current_trace():
        with recording(()):
            return call()
    traced = trace_function(call, [])
    inputs = [stop_gradient(x) if x.dtype.differentiable else x for x in traced.captured_values()]
    return traced.finish(replay(traced.graph, inputs))


def _find(
    task: str,
    f: Function,
    guess: TensorNest,
    solver: Solver | None,
    linear_solver: Solver | None,
    rtol: float | None,
    atol: float,
    maxiter: int,
) -> Any:
    """What `root` and `fixed_point` share."""
    unknowns, is_fixed_point = Unknowns(guess, "the guess"), task == "fixed_point"
    linear = _linear_settings(unknowns, rtol)
    if rtol is not None:  # A derivative is not to be less accurate than it is by default.
        linear = linear._replace(aim=min(linear.aim, unknowns.precision**0.75))
    limits = linear.rtol, _tolerance("atol", atol), _count("maxiter", maxiter)
    settings = newton.Settings(unknowns.precision, *limits, is_fixed_point, solver is not None)
    if solver is not None:
        unknowns = Unknowns(_undifferentiated(solver, f, unknowns), "the answer")

    def residual(x: TensorNest) -> TensorNest:
        result = unknowns.structure.unflatten(unknowns.conform(with_autograph(f)(x), "f"))
        return tf.nest.map_structure(operator.sub, result, x) if is_fixed_point else result

    def staged() -> Any:
        traces = {"function": unknowns.trace(residual, "f")}
        if traces["function"].graph.has_barrier:
            raise ValueError(
                f"{task} differentiates f again and again, so f must be made of ops and cannot "
                "call Python; a solver or a linear_solver may"
            )
        if linear_solver is not None:
            function, solve = unknowns.on_nests(traces["function"]), with_autograph(linear_solver)
            traces |= _solver_traces(
                unknowns,
                lambda b, x: solve(lambda v: jvp(function, (x,), (v,))[1], b),
                lambda b, x: solve(_adjoint_at(function, x), b),
                2,
            )
        describe = functools.partial(System, task, linear=linear, nonlinear=settings)
        return stage(unknowns, traces, describe)

    return compiled(staged)


def root(
    f: Function,
    guess: TensorNest,
    *,
    solver: Solver | None = None,
    linear_solver: Solver | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    maxiter: int = 100,
) -> Any:
    """Finds where `f` is zero, by Newton's method with a line search.

    Beyond 16 unknowns it forms no Jacobian, and needs only products with it.
    The answer is accepted once a Newton step, which estimates its error, is within the tolerance.
    Its derivatives, of any order and in either mode, come from the implicit function theorem: each
    is a linear solve at the root, and keeps none of the steps. They reach the tensors and variables
    that `f` closes over, and not `guess`. `f` is traced at every call, so use `tf.function` where
    speed matters.

    Args:
        f: A function from a nest like `guess` to another. It may not assign variables, draw
            random numbers or call Python. For a minimum, pass the gradient of the objective.
        guess: Where to start: a real or complex tensor, or a nest of them.
        solver: A function `solver(f, guess)` that returns the root, in place of Newton's method.
            It is never differentiated, and outside a trace it may be any Python. Its answer is
            checked by a Newton step or a few, and returned as it is.
        linear_solver: A function `linear_solver(matvec, b)` for the systems of the steps and of the
            derivatives, such as `linear_solve` with other options.
        rtol: The error to allow, relative to the length of the root, and the relative residual to
            allow in a derivative. By default it is the square root of the dtype's epsilon.
        atol: An error to allow in each element beside that, for a root near zero. A few times the
            dtype's epsilon are allowed anyway, once steps no longer help.
        maxiter: The most Newton steps.

    Returns:
        The root, a nest like `guess`.

    Raises:
        ConvergenceError: If no root is found, or the linear solve of a derivative fails, as it does
            where the Jacobian is singular. A compiled function raises it when it runs.

    Examples:
        >>> def square_root(a):
        ...     return tf.func.root(lambda x: x * x - a, 1.0)
        >>> [round(float(y), 4) for y in tf.func.value_and_grad(square_root)(4.0)]
        [2.0, 0.25]
    """
    return _find("root", f, guess, solver, linear_solver, rtol, atol, maxiter)


def fixed_point(
    f: Function,
    guess: TensorNest,
    *,
    solver: Solver | None = None,
    linear_solver: Solver | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    maxiter: int = 1000,
) -> Any:
    """Finds the `x` with `f(x) = x` that repeating `f` leads to.

    It applies `f` until the point hardly moves. Newton's method on `f(x) - x` then finishes, so a
    slow iteration is not mistaken for one that has arrived. Tolerances and derivatives are those of
    `root`, which also finds fixed points that repel.

    Args:
        f: A function from a nest like `guess` to another. It may not assign variables, draw
            random numbers or call Python.
        guess: Where to start: a real or complex tensor, or a nest of them.
        solver: A function `solver(f, guess)` that returns the fixed point, as for `root`.
        linear_solver: A function `linear_solver(matvec, b)` for systems with the Jacobian of
            `f(x) - x`, as for `root`.
        rtol: The error to allow, relative to the length of the point.
        atol: An error to allow in each element beside that.
        maxiter: The most applications of `f`, and the most Newton steps after them.

    Returns:
        The fixed point, a nest like `guess`.

    Raises:
        ConvergenceError: If the iteration does not settle, or the solve of a derivative fails.

    Examples:
        >>> round(float(tf.func.fixed_point(tf.cos, 1.0)), 4)
        0.7391
    """
    return _find("fixed_point", f, guess, solver, linear_solver, rtol, atol, maxiter)
