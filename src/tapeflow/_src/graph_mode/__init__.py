"""Version 1 graphs and sessions, and compile scopes: a front end over traces.

In this package "graph" always means an `OperationGraph`, the growing collection of operations that
users know as `tf.Graph`. The compiler's `Graph` is called an "IR graph", and is never imported
here. One is built, in `plan.py`, for each combination of fetches and feeds that a session runs.
"""
