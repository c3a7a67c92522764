"""Data sets, partitions, sampling and input encoding."""
