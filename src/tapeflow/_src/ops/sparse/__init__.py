"""Sparse tensors: a list of entries, each with its coordinates."""
