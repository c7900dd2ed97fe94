"""Checks, autograd, memory, threads, ranks and progress. Nothing here knows of matrices or kernels."""
