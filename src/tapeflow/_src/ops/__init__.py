"""TensorFlow-shaped functions, composed from primitives so that they inherit every transform."""
