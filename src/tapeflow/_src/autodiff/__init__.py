"""Derivatives of graphs: forward mode, and reverse mode by transposing it."""
