"""Transforms of functions, and statistics of per-example gradients.

What a transform differentiates in may be a nest of tensors, arrays or variables, or a module,
which stands for the list of its trainable variables. All of them nest with each other, with tapes
and accumulators, and with `tf.function`.
"""

from tapeflow._src.exports import namespaces as _namespaces

_namespaces.fill(__name__, lazy=False)
