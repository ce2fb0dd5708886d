"""Loops and branches as native instructions."""
