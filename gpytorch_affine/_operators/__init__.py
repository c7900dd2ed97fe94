"""Lazy covariances whose solves are exact. They know nothing of kernels, maps or models."""
