"""Signals in time: their frames, windows and short-time spectra."""
