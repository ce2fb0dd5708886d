"""Loops and branches, which are primitives that hold graphs, and the lists that they pass on."""
