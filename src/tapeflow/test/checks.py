"""Checks of derivatives and of the machine."""

from collections.abc import Callable, Sequence

import numpy as np

from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensor
from tapeflow._src.ir.types import Tensor
from tapeflow._src.runtime.devices import list_physical_devices
from tapeflow._src.transforms.tape import GradientTape
from tapeflow._src.util.errors import UnimplementedError

Jacobians = tuple[np.ndarray, ...]


def _to_reals(value: TensorLike) -> np.ndarray:
    """The elements as a new vector, in which a complex number takes two places."""
    tensor = to_tensor(value)
    return np.array(tensor, order="C").reshape(-1).view(tensor.dtype.real_dtype.numpy)


def _from_reals(reals: np.ndarray, like: Tensor) -> Tensor:
    return to_tensor(reals.view(like.dtype.numpy).reshape(like.dims))


def _by_tape(f: Callable[[Tensor], Tensor], x: Tensor) -> np.ndarray:
    with GradientTape(persistent=True) as tape:
        tape.watch(x)
        y = f(x)
    outputs, inputs = _to_reals(y), _to_reals(x)
    jacobian = np.zeros((len(outputs), len(inputs)), inputs.dtype)
    for row, unit in zip(jacobian, np.eye(len(outputs), dtype=outputs.dtype), strict=True):
        row[:] = _to_reals(tape.gradient(y, x, _from_reals(unit, y), "zero"))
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
    return (
        tuple(_by_tape(of_one(i), arg) for i, arg in enumerate(args)),
        tuple(_by_differences(of_one(i), arg, step) for i, arg in enumerate(args)),
    )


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
