"""Checking what is written for XLA."""

import numpy as np

import tapeflow as tf


def verify(text):
    """Runs MLIR's parser and verifier."""
    from jaxlib.mlir import ir
    from jaxlib.mlir._mlir_libs import _jax_mlir_ext
    from jaxlib.mlir.dialects import chlo, stablehlo

    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    with ir.Context() as context:
        context.append_dialect_registry(registry)
        stablehlo.register_dialect(context)
        chlo.register_dialect(context)
        assert ir.Module.parse(text).operation.verify()


def on_xla(function, *arrays):
    """A function's results as arrays. It fails unless XLA runs all of the function."""
    compiled, tensors = tf.function(function, backend="xla"), list(map(tf.constant, arrays))
    text = compiled.experimental_get_compiler_ir(*tensors)(stage="stablehlo")
    on_host = [line for line in text.splitlines() if "On the host" in line]
    assert not on_host, on_host
    return tf.nest.map_structure(np.asarray, compiled(*tensors))
