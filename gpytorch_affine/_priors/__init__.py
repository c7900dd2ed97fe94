"""Transformed priors: the transforms, and the mean and kernel that carry them into GPyTorch."""
