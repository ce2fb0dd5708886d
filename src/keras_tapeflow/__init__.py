"""The back end that runs Keras 3 on tapeflow.

Keras imports `keras_tapeflow.src` by itself. Programs use `tf.keras`, and nothing in this package.
"""
