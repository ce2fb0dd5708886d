"""Ragged tensors: flat values, cut into rows of differing lengths at one or more levels.

The algorithms work on `Nested`, which is plain data. `tensor.py` puts the public class on top of
them, and `rules.py` lists the dense ops that take it.
"""
