"""The public names: one table of them, and the lasting paths that pickles use."""
