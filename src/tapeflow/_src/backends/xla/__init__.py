"""The XLA back end and its devices."""
