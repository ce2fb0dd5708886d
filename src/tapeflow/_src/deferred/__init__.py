"""Nodes that wait for sizes, and running the graphs that hold them."""
