"""Ways to solve with a covariance S. Solvers see operators only, and know nothing of kernels or models."""
