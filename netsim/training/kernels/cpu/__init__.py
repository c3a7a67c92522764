"""Fused CPU kernels. They compute the same function as the plain model, on its parameters."""
