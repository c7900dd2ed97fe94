"""Conditioning: the exact posterior, and the variational one."""
