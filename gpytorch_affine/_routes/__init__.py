"""Ways to form A K Bᵀ from a GPyTorch kernel. Routes know nothing of maps or models."""
