"""Connects the native core to the Python above it."""
