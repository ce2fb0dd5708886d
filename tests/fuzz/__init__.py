"""The fuzzer, and its generators of calls."""
