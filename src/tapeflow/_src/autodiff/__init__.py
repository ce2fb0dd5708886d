"""Transforms of graphs: both modes of differentiation, batching, and waiting for sizes."""
