"""tf.function: signatures, traces and their cache."""
