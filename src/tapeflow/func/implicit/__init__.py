"""Solvers whose derivatives come from the implicit function theorem.

`solvers` has the public functions, which turn a user's functions of nests into graphs on one real
vector. `systems` has the primitives that hold those graphs, with their derivatives. They expand to
the loops of `newton` and `krylov`, whose failures `convergence` reports. `hosted` runs `krylov` on
products that are Python.
"""
