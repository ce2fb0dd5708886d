"""Ops that are run for their effect: prints, assertions and calls of Python."""
