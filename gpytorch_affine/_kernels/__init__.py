"""Kernels that the routes know by their type."""
