"""Optimizers: rules that move variables against their gradients."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias, TypedDict, Unpack

import numpy as np

import tapeflow as tf
from tapeflow._src._native import Hold, current_trace
from tapeflow._src.dispatch.aliases import TensorLike
from tapeflow._src.dispatch.convert import to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.indexed_slices import IndexedSlices
from tapeflow._src.ir.protocols import GraphVariable
from tapeflow._src.ir.trace import eagerly, recording, with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.state.foreign import own
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.state.tracking import SlotOwner, Slots
from tapeflow._src.state.variables import Variable

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]

_LearningRate: TypeAlias = "TensorLike | Callable[[Variable], TensorLike]"
_Gradient: TypeAlias = Tensor | IndexedSlices
_Update: TypeAlias = Callable[[Variable, _Gradient, Slots], None]


class _OptionsWithoutDecay(TypedDict, total=False):
    clipnorm: float | None
    clipvalue: float | None
    global_clipnorm: float | None
    name: str | None


class _Options(_OptionsWithoutDecay, total=False):
    """The arguments of `Optimizer`, which its subclasses take as keywords and pass on."""

    weight_decay: float | None


def _in_range(what: str, value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"{what} must be at least 0 and below 1, not {value}")
    return value


@op("x", "rate", "decay")
def _decayed(x: TensorLike, rate: TensorLike, decay: TensorLike) -> Tensor:
    (x,) = to_tensors(x)
    return x - x * (tf.cast(rate, x.dtype) * decay)


class Optimizer(tf.Module, SlotOwner):
    """The base of all optimizers. Their state is variables, so it compiles and checkpoints.

    At most one of the three kinds of clipping may be given. Variables may be complex: clipping and
    mean squares then go by magnitudes, so no direction in the complex plane is special.

    Args:
        learning_rate: A number, which may be assigned later, a variable, or a function of the
            number of steps taken.
        weight_decay: Before each step, variables shrink by the fraction `weight_decay *
            learning_rate`, whatever their gradients.
        clipnorm: Scales each gradient down to at most this norm.
        clipvalue: Limits each element of a gradient to this magnitude.
        global_clipnorm: Scales all gradients down together, to at most this joint norm.
        name: A name for the optimizer and its variables.

    Attributes:
        iterations: An int64 variable that counts the steps.
        slots: For each variable, in order of first use, a dict of the state that is kept for it.
    """

    _slot_names: tuple[str, ...] = ()
    _copied = 0  # In a copy or a pickle, how many variables were copied along with the optimizer.

    def __init__(
        self,
        learning_rate: _LearningRate,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        name: str | None = None,
    ) -> None:
        if [clipnorm, clipvalue, global_clipnorm].count(None) < 2:
            raise ValueError("give at most one of clipnorm, clipvalue and global_clipnorm")
        super().__init__(name)
        self.weight_decay, self.clipnorm = weight_decay, clipnorm
        self.clipvalue, self.global_clipnorm = clipvalue, global_clipnorm
        self.slots, self._positions = [], {}
        with self.name_scope:
            self.iterations = tf.Variable(0, False, name="iterations", dtype=tf.int64)
            if not callable(learning_rate) and not isinstance(learning_rate, tf.Variable):
                rate = tf.cast(
                    tf.convert_to_tensor(learning_rate, dtype_hint=tf.float64), "float64"
                )
                learning_rate = tf.Variable(rate, False, name="learning_rate")
        self._learning_rate: Variable | Callable[[Variable], TensorLike] = learning_rate

    @property
    def learning_rate(self) -> Any:
        """The variable that holds the rate, or what a schedule gives for the present step."""
        rate = self._learning_rate
        return rate(self.iterations) if callable(rate) else rate

    @learning_rate.setter
    def learning_rate(self, value: TensorLike) -> None:
        if not isinstance(self._learning_rate, tf.Variable):
            raise TypeError("the learning rate follows a schedule, so it cannot be set")
        self._learning_rate.assign(value)

    def build(self, variables: Iterable[Variable]) -> None:
        """Makes the state for some variables now, rather than at their first step.

        Args:
            variables: The variables. Those that already have state keep it.
        """
        new = []
        for variable in map(own, variables):
            if not isinstance(variable, tf.Variable):
                raise TypeError(f"an optimizer updates variables, not {variable!r}")
            if variable.ref() not in self._positions:
                new.append(variable)
        if new:
            self._warn_of_twins(new)
            self._add_slots(new)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _copied=len(state["slots"]))

    def _warn_of_twins(self, variables: Sequence[Variable]) -> None:
        """A copy that was made apart from its model has slots for copies of the model's weights."""
        copies = [x for x, slots in self._slots_by_variable()[: self._copied] if slots]
        for variable in variables:
            if any(_are_twins(variable, other) for other in copies):
                warnings.warn(
                    f"this optimizer is a copy, whose slots belong to a copy of {variable.name}, "
                    "so that variable starts with new ones. Copy or pickle an optimizer and its "
                    "model in one call, or use a checkpoint.",
                    RuntimeWarning,
                    stacklevel=3,
                )
                return

    def _new_slots(self, variable: Variable) -> Slots:
        return {name: self._slot(variable, name) for name in self._slot_names}

    def _slot_dtype(self, dtype: tf.DType) -> tf.DType:
        return dtype

    def _slot(self, variable: Variable, name: str) -> Variable:
        dtype = self._slot_dtype(variable.dtype)
        shape = variable.type.dims if variable.type.concrete else variable.shape
        with tf.init_scope(), self.name_scope, tf.device(variable.device):
            path = f"{variable.name.removesuffix(':0')}/{name}"
            return tf.Variable(lambda: tf.zeros(shape, dtype), False, name=path)

    def apply_gradients(
        self, grads_and_vars: Iterable[tuple[TensorLike | IndexedSlices | None, Variable]]
    ) -> Any:
        """Takes one step.

        Args:
            grads_and_vars: Pairs of a gradient and its variable. A variable whose gradient is None
                does not move.

        Returns:
            The variable `iterations`. In a `tf.Graph`, the operation that takes the step.

        Raises:
            ValueError: If every gradient is None, or one has another shape than its variable.
        """
        given = [(g, own(variable)) for g, variable in grads_and_vars]
        with Hold(self.iterations):
            self.build(variable for _, variable in given)
        pairs = [(_checked(g, variable), variable) for g, variable in given if g is not None]
        if not pairs:
            raise ValueError("no gradient was given for any variable")
        # The whole step is atomic. Whoever writes a slot writes its variable too.
        with Hold(self.iterations, *(variable for _, variable in pairs)), recording(()):
            rate, step = tf.convert_to_tensor(self.learning_rate), self.iterations + 1
            update = self._rule(rate, step)
            for g, (_, variable) in zip(self._clipped([g for g, _ in pairs]), pairs, strict=True):
                if self.weight_decay:
                    variable.assign(_decayed(variable, rate, self.weight_decay))
                update(variable, g, self._slots_of(variable))
                if variable.constraint is not None:
                    variable.assign(variable.constraint(variable.read_value()))
            last = self.iterations.assign(step)
        trace = current_trace()
        in_graph = trace is not None and trace is trace.base
        return last.op if in_graph else last

    def minimize(
        self,
        loss: Tensor | Callable[[], Tensor],
        var_list: TensorNest,
        tape: tf.GradientTape | None = None,
    ) -> Any:
        """Computes the gradients of a loss, and takes one step.

        Args:
            loss: A function of no arguments that returns the loss, or a tensor that `tape` or a
                graph recorded.
            var_list: The variables to move, in any nest.
            tape: The tape that recorded `loss`, if that is a tensor.

        Returns:
            What `apply_gradients` returns.
        """
        variables = tf.nest.flatten(var_list)
        if callable(loss):
            with tf.GradientTape() as tape:
                tape.watch(variables)
                loss = with_autograph(loss)()
        elif tape is None and tf.executing_eagerly():
            raise ValueError("pass the tape that recorded the loss, or a function that computes it")
        gradients: Callable[..., Any] = tf.gradients if tape is None else tape.gradient
        return self.apply_gradients(zip(gradients(loss, variables), variables, strict=True))

    def _clipped(self, gradients: Sequence[_Gradient]) -> Sequence[_Gradient]:
        if self.clipnorm is self.clipvalue is self.global_clipnorm is None:
            return gradients
        # Rows that are listed twice must be summed before they are measured.
        dense = list(map(tf.convert_to_tensor, gradients))
        if self.global_clipnorm is not None:
            return _clip_together(dense, self.global_clipnorm)
        if self.clipvalue is not None:
            return [_clip_elements(g, self.clipvalue) for g in dense]
        assert self.clipnorm is not None
        return [tf.clip_by_norm(g, self.clipnorm) for g in dense]

    def _rule(self, rate: Tensor, step: Tensor) -> _Update:
        """What moves each variable and its slots in one step. `step` counts from 1."""
        raise NotImplementedError


def _are_twins(a: Variable, b: Variable) -> bool:
    if a.name != b.name or a.type is not b.type or isinstance(a, GraphVariable):
        return False
    with eagerly():
        return np.array_equal(a.numpy(), b.numpy())


def _clip_elements(g: Tensor, limit: float) -> Tensor:
    if not g.dtype.is_complex:
        return tf.clip_by_value(g, -limit, limit)
    size = tf.abs(g)
    return g * tf.cast(tf.where(size > limit, limit / size, 1), g.dtype)


def _clip_together(gradients: Sequence[Tensor], limit: float) -> list[Tensor]:
    """Clips by the joint norm. The gradients may differ in dtype, as real and complex ones do."""
    groups: dict[tf.DType, list[Tensor]] = {}
    for g in gradients:
        groups.setdefault(g.dtype, []).append(g)
    norm = None
    if len(groups) > 1:
        norms = [tf.cast(tf.linalg.global_norm(group), tf.float64) for group in groups.values()]
        norm = tf.linalg.global_norm(norms)
    clipped = {}
    for dtype, group in groups.items():
        wide = tf.float64 if dtype.real_dtype is tf.float64 else tf.float32
        results, _ = tf.clip_by_global_norm(
            group, limit, None if norm is None else tf.cast(norm, wide)
        )
        clipped[dtype] = (g for g in results if isinstance(g, Tensor))
    return [next(clipped[g.dtype]) for g in gradients]


def _checked(gradient: TensorLike | IndexedSlices, variable: Variable) -> _Gradient:
    """Finds a bad gradient before any variable has moved."""
    if isinstance(gradient, tf.IndexedSlices):
        return gradient
    gradient = tf.convert_to_tensor(gradient, variable.dtype)
    if gradient.type is not variable.type and not variable.shape.is_compatible_with(gradient.shape):
        raise ValueError(
            f"the gradient for {variable.name} has shape {gradient.shape}, not {variable.shape}"
        )
    return gradient


@op("x", "g", "rate")
def _descend(x: TensorLike, g: TensorLike, rate: TensorLike) -> Tensor:
    x, g = to_tensors(x, g)
    return x - tf.cast(rate, x.dtype) * g


@op("x", "g", "velocity", "rate", "momentum")
def _momentum_step(
    x: TensorLike,
    g: TensorLike,
    velocity: TensorLike,
    rate: TensorLike,
    momentum: TensorLike,
    nesterov: bool,
) -> tuple[Tensor, Tensor]:
    """The new value and the new velocity."""
    x, g, velocity, momentum = to_tensors(x, g, velocity, momentum)
    push = tf.cast(rate, x.dtype) * g
    velocity = momentum * velocity - push
    return x + (momentum * velocity - push if nesterov else velocity), velocity


class SGD(Optimizer):
    """Gradient descent, with or without momentum.

    Without momentum, clipping or weight decay, a gradient that is an `IndexedSlices` costs only the
    rows that it touches.

    Args:
        learning_rate: A number, which may be assigned later, a variable, or a function of the
            number of steps taken.
        momentum: The fraction of the last step that carries over to the next: at least 0 and below
            1.
        nesterov: Whether to use Nesterov's form of momentum, which looks one step ahead.
        **kwargs: The other arguments of `Optimizer`: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm` and `name`.

    Examples:
        >>> x = tf.Variable(1.0)
        >>> _ = tf.optimizers.SGD(0.25).minimize(lambda: x * x, [x])
        >>> float(x)
        0.5
    """

    def __init__(
        self,
        learning_rate: _LearningRate = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **kwargs: Unpack[_Options],
    ) -> None:
        self.momentum, self.nesterov = _in_range("momentum", momentum), nesterov
        self._slot_names = ("velocity",) if momentum else ()
        super().__init__(learning_rate, **kwargs)

    def _rule(self, rate: Tensor, step: Tensor) -> _Update:
        return functools.partial(self._update, rate)

    def _update(self, rate: Tensor, variable: Variable, g: _Gradient, slots: Slots) -> None:
        if slots:
            x, velocity = _momentum_step(
                variable, g, slots["velocity"], rate, self.momentum, self.nesterov
            )
            variable.assign(x)
            slots["velocity"].assign(velocity)
        elif isinstance(g, tf.IndexedSlices):
            variable.scatter_sub(tf.IndexedSlices(g.values * tf.cast(rate, g.dtype), g.indices))
        else:
            variable.assign(_descend(variable, g, rate))


def _at_least_float32(dtype: tf.DType) -> tf.DType:
    return tf.float32 if dtype in (tf.float16, tf.bfloat16) else dtype


@op("rate", "step", "*settings")
def _adam_factors(
    rate: TensorLike, step: TensorLike, settings: Sequence[TensorLike], dtype: tf.DType
) -> list[Tensor]:
    """What a step shares among the variables of one dtype: its size, two gains and epsilon."""
    # The corrections are differences of numbers near 1, which float32 would ruin.
    beta_1, beta_2, epsilon = to_tensors(*settings, dtype=tf.float64)
    step, rate = tf.cast(step, tf.float64), tf.cast(rate, tf.float64)
    size = rate * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    # The mean squares of a complex variable are real, though their slots have its dtype.
    real = [tf.cast(value, dtype.real_dtype) for value in (1 - beta_2, epsilon)]
    return [tf.cast(size, dtype), tf.cast(1 - beta_1, dtype), *real]


def _as(x: Tensor, dtype: tf.DType) -> Tensor:
    """Like `tf.cast`, but quicker to trace where it has nothing to do."""
    return x if x.dtype is dtype else tf.cast(x, dtype)


@op("x", "g", "*moments", "*factors")
def _adam(
    x: TensorLike, g: TensorLike, moments: Sequence[TensorLike], factors: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """The new value and moments: the mean, the mean square and, for AMSGrad, its peak."""
    before = [*to_tensors(x, g), *to_tensors(*moments)]
    x, g, m, v, *peak = (_as(value, _at_least_float32(value.dtype)) for value in before)
    size, gain_1, gain_2, epsilon = factors
    square = g * g
    if x.dtype.is_complex:
        square = tf.math.real(g * tf.math.conj(g))
        # Stored by the first release, they may be any complex number.
        v, *peak = (tf.abs(moment) for moment in (v, *peak))
    m, v = m + (g - m) * gain_1, v + (square - v) * gain_2
    squares = [v, *(tf.maximum(highest, v) for highest in peak)]
    root = _as(tf.sqrt(squares[-1]) + epsilon, x.dtype)
    # In a pickle of the first release, the slots of a 16-bit variable have its dtype.
    kept = [_as(moment, before[-1].dtype) for moment in (m, *squares)]
    return _as(x - size * m / root, before[0].dtype), *kept


class Adam(Optimizer):
    """Steps by a moving mean of the gradient, over the root of its moving mean square.

    For a 16-bit variable these are kept in float32, since they would underflow or stop changing.

    Args:
        learning_rate: A number, which may be assigned later, a variable, or a function of the
            number of steps taken.
        beta_1: The fraction of the moving mean that each step keeps.
        beta_2: The fraction of the moving mean square that each step keeps.
        epsilon: A small number that is added to the root of the mean square, before that is
            corrected for its bias.
        amsgrad: Whether to divide by the largest mean square so far, rather than the present one.
        **kwargs: The other arguments of `Optimizer`: `weight_decay`, `clipnorm`, `clipvalue`,
            `global_clipnorm` and `name`.

    Examples:
        >>> x, optimizer = tf.Variable(1.0), tf.optimizers.Adam(0.1)
        >>> with tf.GradientTape() as tape:
        ...     loss = x * x
        >>> _ = optimizer.apply_gradients([(tape.gradient(loss, x), x)])
        >>> round(float(x), 4), int(optimizer.iterations)
        (0.9, 1)
    """

    def __init__(
        self,
        learning_rate: _LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Unpack[_Options],
    ) -> None:
        self.beta_1, self.beta_2 = _in_range("beta_1", beta_1), _in_range("beta_2", beta_2)
        self.epsilon = epsilon
        self._slot_names = ("m", "v", "peak") if amsgrad else ("m", "v")
        super().__init__(learning_rate, **kwargs)

    def _slot_dtype(self, dtype: tf.DType) -> tf.DType:
        return _at_least_float32(dtype)

    def _rule(self, rate: Tensor, step: Tensor) -> _Update:
        @functools.cache
        def factors(dtype: tf.DType) -> list[Tensor]:
            return _adam_factors(rate, step, [self.beta_1, self.beta_2, self.epsilon], dtype)

        def update(variable: Variable, g: _Gradient, slots: Slots) -> None:
            moments = list(slots.values())
            values = _adam(variable, g, moments, factors(_at_least_float32(variable.dtype)))
            for target, value in zip([variable, *moments], values, strict=True):
                target.assign(value)

        return update


class AdamW(Adam):
    """Adam with weight decay, which acts on the variables and not through their gradients.

    Args:
        learning_rate: A number, which may be assigned later, a variable, or a function of the
            number of steps taken.
        weight_decay: Before each step, variables shrink by the fraction `weight_decay *
            learning_rate`, whatever their gradients.
        beta_1: The fraction of the moving mean that each step keeps.
        beta_2: The fraction of the moving mean square that each step keeps.
        epsilon: A small number that is added to the root of the mean square, before that is
            corrected for its bias.
        amsgrad: Whether to divide by the largest mean square so far, rather than the present one.
        **kwargs: The other arguments of `Optimizer`: `clipnorm`, `clipvalue`, `global_clipnorm` and
            `name`.

    Examples:
        >>> x = tf.Variable(1.0)
        >>> _ = tf.optimizers.AdamW(0.5, weight_decay=0.5).apply_gradients([(0.0, x)])
        >>> float(x)
        0.75
    """

    def __init__(
        self,
        learning_rate: _LearningRate = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Unpack[_OptionsWithoutDecay],
    ) -> None:
        super().__init__(
            learning_rate, beta_1, beta_2, epsilon, amsgrad, weight_decay=weight_decay, **kwargs
        )


def __getattr__(name: str) -> NoReturn:
    hint = "" if name.startswith("_") else ": Keras's optimizers are in tf.keras.optimizers"
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}{hint}")


def __dir__() -> list[str]:
    return __all__
