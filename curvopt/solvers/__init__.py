"""One-call solvers. They only drive the transformations."""
