"""Rewrites that make plain chains of what reads a pairwise matrix in some other way.

Each is only kept if the matrix then goes into blocks.
"""
