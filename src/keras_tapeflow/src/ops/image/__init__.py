"""The functions behind `keras.ops.image`, whose docstrings say what they do."""
