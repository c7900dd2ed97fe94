"""Lazy covariances whose solves are exact. They know nothing of kernels, maps or models."""

from . import foreign as foreign  # It registers its conversions with `as_covariance`.
