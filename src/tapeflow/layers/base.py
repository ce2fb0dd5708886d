"""What all layers share."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any, TypeAlias, TypedDict, TypeVar

import numpy as np
from numpy.typing import ArrayLike

import tapeflow as tf
from tapeflow._src._native import current_trace
from tapeflow._src.dispatch.aliases import DTypeLike, ShapeLike
from tapeflow._src.dispatch.tracing import trace_function
from tapeflow._src.graph_mode.trace import GraphTrace
from tapeflow._src.ir.dtypes import DType
from tapeflow._src.ir.protocols import GraphVariable
from tapeflow._src.ir.trace import with_autograph
from tapeflow._src.ir.types import Tensor
from tapeflow._src.runtime.tensor import Reference
from tapeflow._src.state.checkpoint.storage import PathLike
from tapeflow._src.state.nests import TensorNest
from tapeflow._src.state.variables import Variable
from tapeflow._src.util.errors import ShapeError
from tapeflow.layers import weights
from tapeflow.layers.choices import Constraint, Initializer, Regularizer, initial_value
from tapeflow.layers.weights import Names

Training: TypeAlias = bool | Tensor | Variable | None
InputShape: TypeAlias = "ShapeLike | Sequence[InputShape] | Mapping[str, InputShape] | None"
Result = TypeVar("Result")


class LayerOptions(TypedDict, total=False):
    """The arguments of `Layer`, which its subclasses take as keywords and pass on."""

    name: str | None
    trainable: bool
    dtype: DTypeLike | None
    activity_regularizer: Regularizer | None


def _marking_built(build: Callable[..., None]) -> Callable[..., None]:
    """Wraps a subclass's `build`, so that it gets a TensorShape and sets `built`."""

    @functools.wraps(build)
    def wrapped(self: Layer, input_shape: Any) -> None:
        build(self, input_shape if _is_many(input_shape) else tf.TensorShape(input_shape))
        self.built = True

    return wrapped


def _is_many(shape: InputShape) -> bool:
    """Whether `shape` is a nest of the shapes of several inputs, rather than one shape."""
    nested = isinstance(shape, list | tuple) and any(isinstance(x, Sized) for x in shape)
    return nested or isinstance(shape, dict)


class Layer(tf.Module):
    """A module that makes its weights in `build`, and computes in `call`.

    Calling a layer builds it first if need be. Floating inputs are cast to the dtype of the
    weights, and floating data that is not yet a tensor counts as float32 until that dtype is known.

    Where a layer takes an activation, that is a function, None, or the name of one in `tf.nn`, such
    as "relu", "gelu" or "tanh". An initializer is a function of a shape and a dtype, or one of
    "zeros", "ones", "uniform", "random_uniform", "random_normal", "orthogonal", and "glorot_",
    "he_" or "lecun_" followed by "normal" or "uniform".

    Args:
        name: A name for the layer and its weights, by default the class's name in snake case.
        trainable: Whether the weights are trained.
        dtype: The dtype of the weights, by default that of the first input.
        activity_regularizer: A function from the outputs to a penalty, for `losses`.

    Examples:
        >>> class Scale(tf.layers.Layer):
        ...     def build(self, input_shape):
        ...         self.factor = self.add_weight("factor", input_shape[-1:], "ones")
        ...     def call(self, inputs):
        ...         return inputs * self.factor
        >>> layer = Scale()
        >>> layer([[1.0, 2.0]]).numpy()
        array([[1., 2.]], dtype=float32)
        >>> layer.get_weights()
        [array([1., 1.], dtype=float32)]
    """

    _takes_training = False
    # In a copy, the original's order of weights. The copied weights are made in any order.
    _copied_order: Mapping[Reference, int] = {}

    def __init_subclass__(cls) -> None:
        if "build" in vars(cls):
            cls.build = _marking_built(cls.build)  # type: ignore[method-assign]
        cls._takes_training = "training" in inspect.signature(cls.call).parameters

    def __init__(
        self,
        name: str | None = None,
        trainable: bool = True,
        dtype: DTypeLike | None = None,
        activity_regularizer: Regularizer | None = None,
    ) -> None:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__)
        super().__init__(re.sub(r"\W|^(?=\d)", "_", name or words.lower()))
        self.built, self._trainable = False, bool(trainable)
        self._dtype = None if dtype is None else tf.as_dtype(dtype)
        self._learned: list[str] = []  # The weights that are trainable unless the layer is frozen.
        self._regularizers: dict[str, Regularizer] = {}
        self._activity_regularizer = activity_regularizer
        self._activity_loss: Tensor | None = None

    @property
    def dtype(self) -> DType:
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
    def variables(self) -> tuple[Variable, ...]:
        """The weights of this layer and of its sublayers, oldest first."""
        variables = sorted(super().variables, key=lambda variable: variable.serial)
        if order := self._copied_order:
            variables.sort(key=lambda variable: order.get(variable.ref(), len(order)))
        return tuple(variables)

    @property
    def trainable_variables(self) -> tuple[Variable, ...]:
        """Those of `variables` that are trainable."""
        return tuple(x for x in self.variables if x.trainable)

    @property
    def non_trainable_variables(self) -> tuple[Variable, ...]:
        """Those of `variables` that are not trainable, such as moving statistics."""
        return tuple(x for x in self.variables if not x.trainable)

    weights, trainable_weights = variables, trainable_variables

    @property
    def losses(self) -> list[Tensor]:
        """What the regularizers give for the weights and the latest outputs, sublayers included."""
        found = []
        for layer in self._layers():
            found += [f(getattr(layer, name)) for name, f in layer._regularizers.items()]
            if layer._activity_loss is not None:
                found.append(layer._activity_loss)
        return found

    def __getstate__(self) -> dict[str, object]:
        order = {variable.ref(): i for i, variable in enumerate(self.variables)}
        return {**vars(self), "_copied_order": order}

    def _layers(self) -> list[Layer]:
        return [self, *(x for x in self.submodules if isinstance(x, Layer))]

    def add_weight(
        self,
        name: str | None = None,
        shape: Iterable[Any] = (),
        initializer: Initializer = "glorot_uniform",
        trainable: bool = True,
        regularizer: Regularizer | None = None,
        constraint: Constraint | None = None,
    ) -> Variable:
        """Makes a variable and keeps it as the attribute `name`, unless it is there already.

        Args:
            name: The attribute's name, in which "/" becomes "_". By default one is made up.
            shape: The sizes, which must all be known.
            initializer: What gives the first value: a name, or a function of the shape and the
                dtype.
            trainable: Whether the weight is trained, as long as the layer is not frozen.
            regularizer: A function from the weight to a penalty, for `losses`.
            constraint: A function that optimizers apply to the weight after each step.

        Returns:
            The variable, which has the layer's dtype.
        """
        label = name or f"weight_{len(vars(self).keys() - {'_copied_order'})}"
        shape = list(shape)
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
        if trainable:
            self._learned.append(name)
        if regularizer is not None:
            self._regularizers[name] = regularizer
            if isinstance(weight, GraphVariable):
                _collect_penalty(weight, regularizer)
        return weight

    def build(self, input_shape: Any) -> None:
        """Makes the weights for inputs of some shape. Doing it again keeps them.

        Unless a subclass overrides it to make weights of its own, this traces `call`, to build the
        sublayers.

        Args:
            input_shape: The shape of the input, in which the batch size may be None, or a list of
                the shapes of several inputs.
        """
        shapes = input_shape if _is_many(input_shape) else [input_shape]
        types = [tf.TensorSpec(shape, self.dtype).type for shape in shapes]
        trace_function(lambda *xs: self(list(xs) if _is_many(input_shape) else xs[0]), types)

    def call(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Computes the outputs. Subclasses define it, and users call the layer itself.

        Args:
            inputs: A tensor, or a nest of them.
            *args: Any further arguments of the call.
            **kwargs: Its keywords. `training` is passed only if the subclass's `call` names it.

        Returns:
            The outputs.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `call`")

    def __call__(self, inputs: TensorNest, *args: object, **kwargs: object) -> Any:
        """Builds the layer if need be, and calls it.

        Args:
            inputs: A tensor, data that converts to one, or a nest of tensors.
            *args: Further arguments for `call`.
            **kwargs: Keywords for `call`. Any layer takes `training`, whether or not it uses it.

        Returns:
            What `call` returns.
        """
        if isinstance(inputs, tf.Tensor) or not _holds_tensors(inputs):
            inputs = self._converted(inputs)
        if not self.built:
            self._build_for(inputs)
        if not self._takes_training:
            kwargs.pop("training", None)
        outputs = with_autograph(self.call)(inputs, *args, **kwargs)
        self.built = True
        if self._activity_regularizer is not None:
            self._activity_loss = self._activity_regularizer(outputs)
        return outputs

    def _converted(self, inputs: Any) -> Tensor:
        """One input as a tensor, which has the layer's dtype if it is floating."""
        if not isinstance(inputs, tf.Tensor):
            is_data = not isinstance(inputs, tf.Variable) and np.asarray(inputs).dtype.kind == "f"
            inputs = tf.convert_to_tensor(inputs, self.dtype if is_data else None)
        if self._dtype in (None, inputs.dtype) or not inputs.dtype.is_floating:
            return inputs
        return tf.cast(inputs, self._dtype)

    def _build_for(self, inputs: TensorNest) -> None:
        """Runs a subclass's `build`. Without one, the call itself builds the sublayers."""
        first = tf.nest.flatten(inputs)[0]
        if type(self).build is not Layer.build:
            if self._dtype is None and first.dtype.differentiable:
                self._dtype = first.dtype
            self.build(tf.nest.map_structure(lambda x: x.shape, inputs))

    def get_weights(self) -> list[np.ndarray]:
        """Copies the weights to NumPy.

        Returns:
            An array for each of `variables`.
        """
        return list(map(weights.value_of, self.variables))

    def set_weights(self, values: Sequence[ArrayLike]) -> None:
        """Assigns all the weights, or none of them if a value does not fit.

        Args:
            values: An array for each of `variables`, as `get_weights` returns them.
        """
        variables = self.variables
        if len(values) != len(variables):
            raise ValueError(f"{self.name} has {len(variables)} weights, not {len(values)}")
        named = {f"{i} ({variable.name})": variable for i, variable in enumerate(variables)}
        weights.assign_all(
            named, dict(zip(named, map(np.asarray, values), strict=True)), "the list"
        )

    def save_weights(self, path: PathLike) -> None:
        """Writes the weights to a safetensors file, which replaces an older one only when whole.

        Args:
            path: The file to write.
        """
        weights.save_weights(self, path)

    def load_weights(self, path: PathLike, names: Names | None = None) -> None:
        """Reads the weights of a built layer. If any does not fit, none is changed.

        Args:
            path: A safetensors file, the JSON index of a sharded one, or a folder with either.
            names: Maps the names in the file to those of the layer, as in `tf.models.load_weights`.
        """
        weights.load_weights(self, path, names)


def _collect_penalty(weight: Variable, regularizer: Regularizer) -> None:
    """Adds the penalty of a tf.Graph's weight to that graph's regularization losses."""
    with tf.init_scope():
        trace = current_trace()
        assert isinstance(trace, GraphTrace)
        with trace.operation(f"{weight.op.name}/Regularizer", "Regularizer"):
            weight.graph.add_to_collection("regularization_losses", regularizer(weight))


def _holds_tensors(inputs: TensorNest) -> bool:
    """Whether `inputs` is a nest of several inputs, rather than the data of one."""
    nested = isinstance(inputs, list | tuple | dict)
    return nested and any(isinstance(x, tf.Tensor | tf.Variable) for x in tf.nest.flatten(inputs))


def by_phase(
    training: Training, train: Callable[[], Result], infer: Callable[[], Result]
) -> Result:
    """Calls one of two functions. In a trace, `training` may be a tensor."""
    if current_trace() and isinstance(training, tf.Tensor | tf.Variable):
        return tf.cond(tf.cast(training, tf.bool), train, infer)
    return train() if training else infer()
