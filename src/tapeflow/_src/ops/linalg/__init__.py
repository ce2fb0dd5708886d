"""Products, norms, solvers and decompositions."""
