"""The transforms that users call: tapes, accumulators, vectorization and tf.function."""
