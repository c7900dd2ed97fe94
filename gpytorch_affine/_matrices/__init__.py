"""The matrix A, in every form that it takes. Nothing here knows of covariances, kernels or maps."""
