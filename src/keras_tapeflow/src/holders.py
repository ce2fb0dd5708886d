"""Showing tapeflow which of Keras's classes hold variables."""

from keras.src.layers.core.input_layer import InputLayer
from keras.src.layers.layer import Layer
from keras.src.metrics.metric import Metric
from keras.src.optimizers.base_optimizer import BaseOptimizer

from tapeflow._src.state import foreign

# A model's running scores come and go with `compile`. TensorFlow does not save them either.
_SCORES = "_compile_metrics", "_loss_tracker", "_metrics"


def register_holders() -> None:
    for kind in Layer, Metric, BaseOptimizer:
        foreign.ForeignModule.register(kind)
    foreign.saved_attributes.register(Layer, _saved_attributes)


def _saved_attributes(layer: Layer) -> dict[str, object]:
    attributes = {name: value for name, value in vars(layer).items() if name not in _SCORES}
    # Building a Sequential puts an input before its layers, which must not change their positions.
    attributes["_layers"] = [x for x in layer._layers if not isinstance(x, InputLayer)]
    return attributes
