"""Loops and branches: primitives that hold graphs, and their rules."""

import tapeflow.control.batching  # noqa: F401
