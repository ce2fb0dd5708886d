"""Loops and branches: primitives that hold graphs, and their rules."""
