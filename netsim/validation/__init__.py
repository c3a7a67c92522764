"""Comparisons with published results and closed forms."""
