"""Positions, path gain, fading and channel estimation."""
