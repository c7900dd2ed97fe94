"""A stationary kernel on an even grid, by FFT."""
