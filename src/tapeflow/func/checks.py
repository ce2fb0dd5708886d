"""Checking derivatives against finite differences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow._src._native import VariableBase
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.foreign import ForeignModule, own
from tapeflow._src.state.module import trainable_in
from tapeflow._src.util import nest
from tapeflow.func.derivatives import jvp, vjp
from tapeflow.func.parameters import substituted

Flat = Callable[..., list[Tensor]]  # From float tensors to a list of them.


def _inner(a: Sequence[TensorLike], b: Sequence[TensorLike]) -> float:
    return float(sum(np.vdot(_wide(x), _wide(y)).real for x, y in zip(a, b, strict=True)))


def _wide(x: TensorLike) -> np.ndarray:
    return np.asarray(x).astype(np.complex128)


def _length(parts: Sequence[TensorLike]) -> float:
    return float(np.sqrt(_inner(parts, parts)))


class _Checker:
    """Compares derivatives at one point with finite differences, along random directions."""

    def __init__(
        self,
        point: list[Tensor],
        names: list[str],
        modes: Sequence[str],
        step: float,
        rtol: float,
        atol: float,
    ) -> None:
        self.point, self.names, self.modes = point, names, modes
        self.step, self.rtol, self.atol = step, rtol, atol
        self.random = np.random.default_rng(0)

    def _like(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        def draw(x: Tensor) -> np.ndarray:
            real, imaginary = self.random.standard_normal((2, *x.dims))
            return real + 1j * imaginary if x.dtype.is_complex else real

        return [tf.constant(np.asarray(draw(x)).astype(x.dtype.numpy)) for x in tensors]

    def _difference(self, f: Flat, direction: list[Tensor]) -> list[np.ndarray]:
        """Central differences of fourth order."""

        def at(multiple: int) -> list[np.ndarray]:
            pairs = zip(self.point, direction, strict=True)
            return [_wide(y) for y in f(*[x + multiple * self.step * d for x, d in pairs])]

        values = zip(at(1), at(-1), at(2), at(-2), strict=True)
        return [(8 * (a - b) - (c - d)) / (12 * self.step) for a, b, c, d in values]

    def _compare(self, gap: float, scale: float, modes: list[str], name: str) -> None:
        if not gap <= self.atol + self.rtol * scale:
            raise AssertionError(
                f"the derivative of order {len(modes)} in {name}, by {' over '.join(modes)} mode, "
                f"differs from finite differences by {gap:.3g}, where its size is {scale:.3g}"
            )

    def check(self, f: Flat, order: int, inner: list[str]) -> None:
        """Checks the derivatives of `f`, which is itself a derivative by the `inner` modes."""
        outputs, pull_back = vjp(f, *self.point)
        tangents, cotangents = self._like(self.point), self._like(outputs)
        pulled_back = pull_back(cotangents) if "reverse" in self.modes else ()
        for i, name in enumerate(self.names):
            direction = [t if k == i else tf.zeros_like(t) for k, t in enumerate(tangents)]
            expected = self._difference(f, direction)
            if "reverse" in self.modes:
                gap = abs(_inner(pulled_back, direction) - _inner(cotangents, expected))
                self._compare(gap, _length(expected), ["reverse", *inner], name)
            if "forward" in self.modes:
                pairs = zip(jvp(f, self.point, direction)[1], expected, strict=True)
                gap = _length([_wide(found) - wanted for found, wanted in pairs])
                self._compare(gap, _length(expected), ["forward", *inner], name)
        derivatives: dict[str, Flat] = {
            "reverse": lambda *xs: list(vjp(f, *xs)[1](cotangents)),
            "forward": lambda *xs: jvp(f, xs, tangents)[1],
        }
        if order > 1:
            for mode in self.modes:
                self.check(derivatives[mode], order - 1, [mode, *inner])


def _sources(args: Sequence[object]) -> tuple[list[Any], dict[str, Tensor | VariableBase]]:
    """The leaves of the arguments, and by name the tensors and variables that have derivatives."""
    leaves, spec = nest.split(tuple(args))
    converts = np.ndarray | np.generic | float | complex
    leaves = [
        tf.convert_to_tensor(x, dtype_hint=tf.float64 if type(x) is float else None)
        if isinstance(x, converts)
        else own(x)
        for x in leaves
    ]
    named: dict[str, Tensor | VariableBase] = {}
    for path, leaf in zip(spec.paths(), leaves, strict=True):
        name = "args" + "".join(f"[{key!r}]" for key in path)
        if isinstance(leaf, tf.Module | ForeignModule):
            variables = enumerate(trainable_in(leaf))
            named.update((f"{name}.trainable_variables[{i}]", v) for i, v in variables)
        elif isinstance(leaf, Tensor | VariableBase) and leaf.type.dtype.differentiable:
            named[name] = leaf
    return leaves, named


def check_gradients(
    f: Callable[..., Any],
    args: Sequence[object],
    order: int = 2,
    modes: Sequence[str] = ("reverse", "forward"),
    step: float | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Checks the derivatives of `f(*args)` against finite differences, along random directions.

    Use float64, at a point where `f` is smooth. The default step and tolerances follow the least
    precise dtype among the arguments and results.

    Args:
        f: A function of tensors, or of nests of them.
        args: A tuple of the arguments. All floating and complex tensors, arrays, numbers and
            variables in them are checked, and the trainable variables of modules.
        order: The highest order of derivative to check.
        modes: "reverse", "forward" or both. Every way to nest them is tried.
        step: The step of the finite differences.
        rtol: The tolerance, relative to the size of the derivative.
        atol: The absolute tolerance, which is added to that.

    Raises:
        AssertionError: If a derivative is wrong. The message gives the argument, the order and the
            modes.

    Examples:
        >>> tf.func.check_gradients(tf.sin, [np.array([0.5, 2.0])])
    """
    if not isinstance(args, list | tuple):
        raise TypeError("args must be a tuple, with an item for each argument")
    if order < 1 or not modes or not set(modes) <= {"reverse", "forward"}:
        raise ValueError("order must be positive, and modes some of 'reverse' and 'forward'")
    args = nest.map_structure(lambda x: tf.identity(x) if isinstance(x, Tensor) else x, tuple(args))
    leaves, named = _sources(args)
    if not named:
        raise ValueError("no argument is a float or complex tensor")
    sources, spec = list(named.values()), nest.split(args)[1]
    variables = [x for x in sources if isinstance(x, VariableBase)]

    def flat(*values: Tensor) -> list[Tensor]:
        new = {id(x): value for x, value in zip(sources, values, strict=True)}
        given = spec.unflatten(
            [x if isinstance(x, VariableBase) else new.get(id(x), x) for x in leaves]
        )
        weights = [new[id(v)] for v in variables]
        result = substituted(lambda: f(*given), variables, weights) if variables else f(*given)
        results = [tf.convert_to_tensor(y) for y in nest.flatten(result) if y is not None]
        return [y for y in results if y.dtype.differentiable]

    point = [tf.convert_to_tensor(x) for x in sources]
    results = flat(*point)
    if not results:
        raise ValueError("the function returns no float or complex tensor")
    precision = max(float(x.dtype.real_dtype.info.eps) for x in [*point, *results])
    tolerance = 100 * precision ** (2 / 3)
    rtol, atol = (tolerance if t is None else t for t in (rtol, atol))
    _Checker(point, list(named), modes, step or precision ** (1 / 3), rtol, atol).check(
        flat, order, []
    )
