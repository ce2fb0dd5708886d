"""Optimizers: rules that move variables against their gradients."""

from collections.abc import Callable, Iterable
from typing import Any

import tapeflow as tf
from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.convert import to_tensors
from tapeflow._src.dispatch.op import op
from tapeflow._src.ir.trace import recording, with_autograph

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]


def _in_range(what: str, value: float) -> float:
    if not 0 <= value < 1:
        raise ValueError(f"{what} must be at least 0 and below 1, not {value}")
    return value


@op("x", "rate", "decay")
def _decayed(x: Any, rate: Any, decay: Any) -> Any:
    (x,) = to_tensors(x)
    return x - x * (tf.cast(rate, x.dtype) * decay)


class Optimizer(tf.Module):
    """What all optimizers share. Their state is variables, so it compiles and checkpoints.

    `learning_rate` is a number, which may be assigned later, or a function of the step count.
    `weight_decay` shrinks variables by that share of the rate, apart from the gradient. Gradients
    may be clipped by value, by their own norms, or by their joint norm.
    """

    _slot_names: tuple[str, ...] = ()

    def __init__(
        self,
        learning_rate: Any,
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
        self.slots: list[dict[str, Any]] = []  # For each variable, in order of first use.
        self._positions: dict[Any, int] = {}
        with self.name_scope:
            self.iterations: Any = tf.Variable(0, False, name="iterations", dtype=tf.int64)
            if not callable(learning_rate) and not isinstance(learning_rate, tf.Variable):
                rate = tf.cast(
                    tf.convert_to_tensor(learning_rate, dtype_hint=tf.float64), "float64"
                )
                learning_rate = tf.Variable(rate, False, name="learning_rate")
        self._learning_rate = learning_rate

    @property
    def learning_rate(self) -> Any:
        """The variable that holds the rate, or what a schedule gives for the present step."""
        rate = self._learning_rate
        return rate(self.iterations) if callable(rate) else rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if callable(self._learning_rate):
            raise TypeError("the learning rate follows a schedule, so it cannot be set")
        self._learning_rate.assign(value)

    def build(self, variables: Iterable[Any]) -> None:
        """Makes the state for these variables now, rather than at their first step."""
        for variable in variables:
            if not isinstance(variable, tf.Variable):
                raise TypeError(f"an optimizer updates variables, not {variable!r}")
            if variable.ref() not in self._positions:
                self._positions[variable.ref()] = len(self.slots)
                self.slots.append({name: self._slot(variable, name) for name in self._slot_names})

    def _slot(self, variable: Any, name: str) -> Any:
        with tf.init_scope(), self.name_scope:
            path = f"{variable.name.removesuffix(':0')}/{name}"
            return tf.Variable(lambda: tf.zeros(variable.shape, variable.dtype), False, name=path)

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        """Takes one step, for each (gradient, variable) pair whose gradient is not None.

        In a `tf.Graph`, returns the operation that takes the step.
        """
        pairs = [(g, variable) for g, variable in grads_and_vars]
        self.build(variable for _, variable in pairs)
        pairs = [(_checked(g, variable), variable) for g, variable in pairs if g is not None]
        if not pairs:
            raise ValueError("no gradient was given for any variable")
        with recording(()):
            rate, step = tf.convert_to_tensor(self.learning_rate), self.iterations + 1
            for g, (_, variable) in zip(self._clipped([g for g, _ in pairs]), pairs, strict=True):
                if self.weight_decay:
                    variable.assign(_decayed(variable, rate, self.weight_decay))
                self._update(variable, g, self.slots[self._positions[variable.ref()]], rate, step)
                if variable.constraint is not None:
                    variable.assign(variable.constraint(variable.read_value()))
            last = self.iterations.assign(step)
        trace = current_trace()
        return last if trace is None or trace is not trace.base else last.op

    def minimize(self, loss: Any, var_list: Any, tape: Any = None) -> Any:
        """Takes one step on `loss`: a function, or a tensor that `tape` or a graph recorded."""
        variables = tf.nest.flatten(var_list)
        if callable(loss):
            with tf.GradientTape() as tape:
                tape.watch(variables)
                loss = with_autograph(loss)()
        elif tape is None and tf.executing_eagerly():
            raise ValueError("pass the tape that recorded the loss, or a function that computes it")
        gradients: Callable[..., Any] = tf.gradients if tape is None else tape.gradient
        return self.apply_gradients(zip(gradients(loss, variables), variables, strict=True))

    def _clipped(self, gradients: list[Any]) -> list[Any]:
        if self.clipnorm is self.clipvalue is self.global_clipnorm is None:
            return gradients
        # Rows that are listed twice must be summed before they are measured.
        dense = list(map(tf.convert_to_tensor, gradients))
        if self.global_clipnorm is not None:
            return list(tf.clip_by_global_norm(dense, self.global_clipnorm)[0])
        if self.clipvalue is not None:
            return [tf.clip_by_value(g, -self.clipvalue, self.clipvalue) for g in dense]
        return [tf.clip_by_norm(g, self.clipnorm) for g in dense]

    def _update(self, variable: Any, g: Any, slots: dict[str, Any], rate: Any, step: Any) -> None:
        raise NotImplementedError


def _checked(gradient: Any, variable: Any) -> Any:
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
def _descend(x: Any, g: Any, rate: Any) -> Any:
    x, g = to_tensors(x, g)
    return x - tf.cast(rate, x.dtype) * g


@op("x", "g", "velocity", "rate", "momentum")
def _coast(x: Any, g: Any, velocity: Any, rate: Any, momentum: Any, nesterov: bool) -> Any:
    x, g, velocity, momentum = to_tensors(x, g, velocity, momentum)
    push = tf.cast(rate, x.dtype) * g
    velocity = momentum * velocity - push
    return x + (momentum * velocity - push if nesterov else velocity), velocity


class SGD(Optimizer):
    """Gradient descent. Without momentum, `IndexedSlices` cost only the rows that they touch."""

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        **kwargs: Any,
    ) -> None:
        self.momentum, self.nesterov = _in_range("momentum", momentum), nesterov
        self._slot_names = ("velocity",) if momentum else ()
        super().__init__(learning_rate, **kwargs)

    def _update(self, variable: Any, g: Any, slots: dict[str, Any], rate: Any, step: Any) -> None:
        if slots:
            x, velocity = _coast(variable, g, slots["velocity"], rate, self.momentum, self.nesterov)
            variable.assign(x)
            slots["velocity"].assign(velocity)
        elif isinstance(g, tf.IndexedSlices):
            variable.scatter_sub(tf.IndexedSlices(g.values * tf.cast(rate, g.dtype), g.indices))
        else:
            variable.assign(_descend(variable, g, rate))


@op("x", "g", "*moments", "rate", "step", "*settings")
def _adam(x: Any, g: Any, moments: Any, rate: Any, step: Any, settings: Any) -> Any:
    """The new value and moments: the mean, the mean square and, for AMSGrad, its peak."""
    x, g, m, v, *peak = to_tensors(x, g, *moments)
    # The corrections are differences of numbers near 1, which float32 would ruin.
    beta_1, beta_2, epsilon = to_tensors(*settings, dtype=tf.float64)
    step, rate = tf.cast(step, tf.float64), tf.cast(rate, tf.float64)
    size = rate * tf.sqrt(1 - beta_2**step) / (1 - beta_1**step)
    size, gain_1, gain_2, epsilon = (
        tf.cast(number, x.dtype) for number in (size, 1 - beta_1, 1 - beta_2, epsilon)
    )
    m, v = m + (g - m) * gain_1, v + (g * g - v) * gain_2
    moments = [m, v, *(tf.maximum(highest, v) for highest in peak)]
    return x - size * m / (tf.sqrt(moments[-1]) + epsilon), *moments


class Adam(Optimizer):
    """Steps by a moving mean of the gradient, over the root of its moving mean square."""

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        **kwargs: Any,
    ) -> None:
        self.beta_1, self.beta_2 = _in_range("beta_1", beta_1), _in_range("beta_2", beta_2)
        self.epsilon, self._slot_names = epsilon, ("m", "v", "peak") if amsgrad else ("m", "v")
        super().__init__(learning_rate, **kwargs)

    def _update(self, variable: Any, g: Any, slots: dict[str, Any], rate: Any, step: Any) -> None:
        moments, settings = list(slots.values()), [self.beta_1, self.beta_2, self.epsilon]
        values = _adam(variable, g, moments, rate, step, settings)
        for target, value in zip([variable, *moments], values, strict=True):
            target.assign(value)


class AdamW(Adam):
    """Adam with weight decay. After `weight_decay`, it takes what `Adam` does."""

    def __init__(
        self, learning_rate: Any = 0.001, weight_decay: float = 0.004, *args: Any, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, *args, weight_decay=weight_decay, **kwargs)
