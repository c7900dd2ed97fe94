"""Lazy float64 covariances: their interface, algebra and structures. They know nothing of kernels or solves."""
