"""Checks of derivatives and of the machine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.dispatch.scopes import executing_eagerly
from tapeflow._src.graph_mode.operation import Feeds, Runner, default_sessions
from tapeflow._src.graph_mode.ops import placeholder
from tapeflow._src.graph_mode.session import Session
from tapeflow._src.ir.arrays import from_numpy
from tapeflow._src.ir.trace import eagerly
from tapeflow._src.ir.types import Tensor
from tapeflow._src.runtime.devices import list_logical_devices, list_physical_devices
from tapeflow._src.transforms.tape import GradientTape
from tapeflow._src.util.errors import UnimplementedError

Jacobians = tuple[np.ndarray, ...]


def _to_reals(value: TensorLike) -> np.ndarray:
    """The elements as a new vector, in which a complex number takes two places."""
    tensor = to_tensor(value)
    return np.array(tensor, order="C").reshape(-1).view(tensor.dtype.real_dtype.numpy)


def _from_reals(reals: np.ndarray, like: Tensor) -> Tensor:
    return to_tensor(reals.view(like.dtype.numpy).reshape(like.dims))


def session_or_new() -> Runner:
    """The default session, or else a new one for the default graph."""
    return default_sessions.stack[-1] if default_sessions.stack else Session()


_Function = Callable[[Tensor], Tensor]


def _with_pullback(f: _Function, x: Tensor) -> tuple[Tensor, _Function]:
    """`f(x)`, and the function from a cotangent of that to the gradient in `x`."""
    with GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = f(x)
    return y, lambda seed: tape.gradient(y, x, seed, "zero")


def _eager_pair(f: _Function, x: Tensor) -> tuple[_Function, _Function]:
    """`f` and its pullback at `x`, as functions of eager tensors, even in a tf.Graph."""
    if executing_eagerly():
        return f, _with_pullback(f, x)[1]
    session, argument = session_or_new(), placeholder(x.dtype, x.shape)
    y, pullback = _with_pullback(f, argument)
    seed = placeholder(y.dtype, y.shape)
    gradient = to_tensor(pullback(seed))

    def run(fetch: Tensor, feeds: Feeds) -> Tensor:
        return to_tensor(session.run(fetch, feeds))

    return (
        lambda value: run(y, {argument: value}),
        lambda value: run(gradient, {argument: x, seed: value}),
    )


def _by_tape(pullback: _Function, x: Tensor, y: Tensor) -> np.ndarray:
    outputs, inputs = _to_reals(y), _to_reals(x)
    jacobian = np.zeros((len(outputs), len(inputs)), inputs.dtype)
    for row, unit in zip(jacobian, np.eye(len(outputs), dtype=outputs.dtype), strict=True):
        row[:] = _to_reals(pullback(_from_reals(unit, y)))
    return jacobian


def _by_differences(f: Callable[[Tensor], Tensor], x: Tensor, delta: float) -> np.ndarray:
    inputs = _to_reals(x)
    jacobian = np.zeros((len(_to_reals(f(x))), len(inputs)), inputs.dtype)
    for i in range(len(inputs)):
        ahead, behind = inputs.copy(), inputs.copy()
        ahead[i] += delta
        behind[i] -= delta
        rise = _to_reals(f(_from_reals(ahead, x))) - _to_reals(f(_from_reals(behind, x)))
        jacobian[:, i] = rise / (2 * delta)
    return jacobian


def compute_gradient(
    f: Callable[..., TensorLike], x: Sequence[TensorLike], delta: float | None = None
) -> tuple[Jacobians, Jacobians]:
    """Computes the Jacobians of `f(*x)` twice, so that a test can compare them.

    In a `tf.Graph` it uses the default session, or else a new one.

    Args:
        f: A function that returns one tensor.
        x: A list of its arguments. Differences are most accurate in float64.
        delta: The step of the central differences. By default 1/1024.

    Returns:
        A pair: the Jacobians by reverse mode, and those by differences. Each is a tuple with an
        array for each argument, which has a row for each element of the result and a column for
        each of the argument. A complex element counts as two.

    Examples:
        >>> exact, numerical = tf.test.compute_gradient(tf.square, [tf.constant([1.0, 3.0])])
        >>> exact[0].tolist()
        [[2.0, 0.0], [0.0, 6.0]]
    """
    if not isinstance(x, list | tuple):
        raise ValueError(f"x must be a list of the arguments of f, not a {type(x).__name__}")
    args = list(map(to_tensor, x))

    def of_one(i: int) -> Callable[[Tensor], Tensor]:
        return lambda value: to_tensor(f(*args[:i], value, *args[i + 1 :]))

    step = 1 / 1024 if delta is None else delta
    points = args if executing_eagerly() else list(map(from_numpy, _values(args)))
    pairs = [(at, *_eager_pair(of_one(i), at)) for i, at in enumerate(points)]
    with contextlib.nullcontext() if executing_eagerly() else eagerly():
        return (
            tuple(_by_tape(pullback, at, g(at)) for at, g, pullback in pairs),
            tuple(_by_differences(g, at, step) for at, g, _ in pairs),
        )


def _values(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    """The values of a graph's tensors, and of eager ones."""
    session = session_or_new()
    return [np.asarray(x if type(x) is Tensor else session.run(x)) for x in tensors]


def is_gpu_available(
    cuda_only: bool = False, min_cuda_compute_capability: tuple[int, int] | None = None
) -> bool:
    """Tells whether tapeflow can run on a GPU here.

    Args:
        cuda_only: Has no effect, since every supported GPU runs CUDA.
        min_cuda_compute_capability: Not supported. If there is a GPU, any value but None raises
            UnimplementedError.

    Returns:
        Whether there is at least one GPU.
    """
    found = bool(list_physical_devices("GPU"))
    if found and min_cuda_compute_capability is not None:
        raise UnimplementedError("the compute capability of a GPU is not known")
    return found


def gpu_device_name() -> str:
    """Returns the name of the first visible GPU, or "" if there is none."""
    return next((device.name for device in list_logical_devices("GPU")), "")
