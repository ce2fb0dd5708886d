"""What all layers share."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import tapeflow as tf
from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers import weights
from tapeflow.layers.choices import initial_value


def _remembering(build: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(build)
    def wrapped(self: "Layer", input_shape: Any) -> None:
        build(self, input_shape if _is_many(input_shape) else tf.TensorShape(input_shape))
        self.built = True

    return wrapped


def _is_many(shape: Any) -> bool:
    nested = isinstance(shape, list | tuple) and any(hasattr(x, "__len__") for x in shape)
    return nested or isinstance(shape, dict)


class Layer(tf.Module):
    """A module that makes its weights in `build`, and computes in `call`.

    Weights have the given `dtype`, or else that of the first input, and floating inputs are cast
    to it. Data that is not yet a tensor counts as float32.
    """

    _takes_training = False

    def __init_subclass__(cls) -> None:
        if "build" in vars(cls):
            cls.build = _remembering(cls.build)  # type: ignore[method-assign]
        cls._takes_training = "training" in inspect.signature(cls.call).parameters

    def __init__(
        self,
        name: str | None = None,
        trainable: bool = True,
        dtype: Any = None,
        activity_regularizer: Any = None,
    ) -> None:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__)
        super().__init__(re.sub(r"\W|^(?=\d)", "_", name or words.lower()))
        self.built, self._trainable = False, bool(trainable)
        self._dtype = None if dtype is None else tf.as_dtype(dtype)
        self._learned: list[str] = []  # The weights that are trainable unless the layer is frozen.
        self._regularizers: dict[str, Any] = {}
        self._activity_regularizer, self._activity_loss = activity_regularizer, None

    @property
    def dtype(self) -> Any:
        """The dtype of the weights."""
        return self._dtype or tf.float32

    @property
    def trainable(self) -> bool:
        """Whether the weights are trained. Setting it freezes or thaws sublayers too."""
        return self._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        for layer in self._layers():
            layer._trainable = bool(value)
            for name in layer._learned:
                getattr(layer, name)._trainable = bool(value)

    @property
    def variables(self) -> tuple[Any, ...]:
        """The weights of this layer and of its sublayers, oldest first."""
        return tuple(sorted(super().variables, key=lambda variable: variable.serial))

    @property
    def trainable_variables(self) -> tuple[Any, ...]:
        """Those of `variables` that are trainable."""
        return tuple(x for x in self.variables if x.trainable)

    @property
    def non_trainable_variables(self) -> tuple[Any, ...]:
        """Those of `variables` that are not trainable, such as moving statistics."""
        return tuple(x for x in self.variables if not x.trainable)

    weights, trainable_weights = variables, trainable_variables

    @property
    def losses(self) -> list[Any]:
        """What the regularizers give for the weights and the latest outputs, sublayers included."""
        found = []
        for layer in self._layers():
            found += [f(getattr(layer, name)) for name, f in layer._regularizers.items()]
            found += [] if layer._activity_loss is None else [layer._activity_loss]
        return found

    def _layers(self) -> list["Layer"]:
        return [self, *(x for x in self.submodules if isinstance(x, Layer))]

    def add_weight(
        self,
        name: str | None = None,
        shape: Sequence[Any] = (),
        initializer: Any = "glorot_uniform",
        trainable: bool = True,
        regularizer: Any = None,
        constraint: Any = None,
    ) -> Any:
        """Makes a variable and keeps it as the attribute `name`, unless it is there already."""
        label, shape = name or f"weight_{len(vars(self))}", list(shape)
        name = label.replace("/", "_")
        if None in shape:
            raise ShapeError(
                f"{self.name}: {name} would have shape {shape}; that size must be known"
            )
        if isinstance(weight := getattr(self, name, None), tf.Variable):
            if weight.shape != shape:
                raise ShapeError(f"{self.name}: {name} has shape {weight.shape}, not {shape}")
            return weight
        self._dtype = dtype = self.dtype
        with self.name_scope:
            weight = tf.Variable(
                lambda: initial_value(initializer, shape, dtype),
                trainable=trainable and self._trainable,
                name=label,
                constraint=constraint,
            )
        setattr(self, name, weight)
        self._learned += [name] * trainable
        if regularizer is not None:
            self._regularizers[name] = regularizer
            if hasattr(weight, "graph"):
                _collect_penalty(weight, regularizer)
        return weight

    def build(self, input_shape: Any) -> None:
        """Makes the weights for inputs of this shape. Doing it again keeps them.

        Unless a subclass makes weights of its own here, this traces `call`, to build sublayers.
        """
        shapes = input_shape if _is_many(input_shape) else [input_shape]
        types = [tf.TensorSpec(shape, self.dtype).type for shape in shapes]
        trace_function(lambda *xs: self(list(xs) if _is_many(input_shape) else xs[0]), types)

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Computes the outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define `call`")

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Builds the layer if need be, and calls it. Any layer takes the keyword `training`."""
        if isinstance(inputs, tf.Tensor) or not _holds_tensors(inputs):
            inputs = self._converted(inputs)
        if not self.built:
            self._prepare(inputs)
        if not self._takes_training:
            kwargs.pop("training", None)
        outputs = with_autograph(self.call)(inputs, *args, **kwargs)
        self.built = True
        if self._activity_regularizer is not None:
            self._activity_loss = self._activity_regularizer(outputs)
        return outputs

    def _converted(self, inputs: Any) -> Any:
        if not isinstance(inputs, tf.Tensor):
            is_data = not isinstance(inputs, tf.Variable) and np.asarray(inputs).dtype.kind == "f"
            inputs = tf.convert_to_tensor(inputs, self.dtype if is_data else None)
        if self._dtype in (None, inputs.dtype) or not inputs.dtype.is_floating:
            return inputs
        return tf.cast(inputs, self._dtype)

    def _prepare(self, inputs: Any) -> None:
        first = tf.nest.flatten(inputs)[0]
        if type(self).build is not Layer.build:
            if self._dtype is None and first.dtype.differentiable:
                self._dtype = first.dtype
            self.build(tf.nest.map_structure(lambda x: x.shape, inputs))

    def get_weights(self) -> list[np.ndarray]:
        """Returns the value of each of `variables`."""
        return list(map(weights.value_of, self.variables))

    def set_weights(self, values: Sequence[Any]) -> None:
        """Assigns each of `variables`, or none of them if a value does not fit."""
        variables = self.variables
        if len(values) != len(variables):
            raise ValueError(f"{self.name} has {len(variables)} weights, not {len(values)}")
        named = {f"{i} ({variable.name})": variable for i, variable in enumerate(variables)}
        weights.assign_all(
            named, dict(zip(named, map(np.asarray, values), strict=True)), "the list"
        )

    def save_weights(self, path: Any) -> None:
        """Writes the weights to a safetensors file, atomically."""
        weights.save_weights(self, path)

    def load_weights(self, path: Any) -> None:
        """Reads what `save_weights` wrote. If any weight does not fit, none is changed."""
        weights.load_weights(self, path)


def _collect_penalty(weight: Any, regularizer: Any) -> None:
    with tf.init_scope(), current_trace().operation(f"{weight.op.name}/Regularizer", "Regularizer"):
        weight.graph.add_to_collection("regularization_losses", regularizer(weight))


def _holds_tensors(inputs: Any) -> bool:
    """Whether `inputs` is a nest of several inputs, rather than the data of one."""
    nested = isinstance(inputs, list | tuple | dict)
    return nested and any(isinstance(x, tf.Tensor | tf.Variable) for x in tf.nest.flatten(inputs))


def by_phase(training: Any, train: Callable[[], Any], infer: Callable[[], Any]) -> Any:
    """Calls one of two functions. In a trace, `training` may be a tensor."""
    if current_trace() and isinstance(training, tf.Tensor | tf.Variable):
        return tf.cond(tf.cast(training, tf.bool), train, infer)
    return train() if training else infer()
