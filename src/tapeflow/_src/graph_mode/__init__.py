"""Version 1 graphs and sessions, and compile scopes: a front end over traces.

In this package `Graph` and "graph" always mean the public `tf.Graph`, a growing collection of
operations. The compiler's `ir.graph.Graph` is called an "IR graph", and is never imported here.
One is built, in `plan.py`, for each combination of fetches and feeds that a session runs.
"""
