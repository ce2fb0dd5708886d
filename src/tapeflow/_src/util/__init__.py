"""Plumbing that knows nothing of graphs: errors, nests, caches and locks."""
