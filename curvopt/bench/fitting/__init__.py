"""Full-batch problems, and solvers that are counted in gradient evaluations."""
