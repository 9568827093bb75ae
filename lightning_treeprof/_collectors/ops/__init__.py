"""Operator windows, through torch's profiler."""
