"""Loops, branches and TensorArray, over nests of tensors."""
