"""All adaptation to GPyTorch, linear_operator and BoTorch."""
