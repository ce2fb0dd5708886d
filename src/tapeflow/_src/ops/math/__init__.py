"""Elementwise functions, reductions and Fourier transforms."""
