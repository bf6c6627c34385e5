"""The oracle: each query as a Pyomo MILP, and the boundary to the solvers."""
