"""Optimal allocation of clocks, powers and bandwidth. docs/allocation.md has the model."""
