"""Loops and branches: primitives that hold graphs, and their rules."""

import tapeflow._src.control_flow.batching  # noqa: F401
