"""Types, graphs and primitives, and the traces that build graphs."""
