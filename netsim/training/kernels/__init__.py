"""Compiled kernels for local training."""
