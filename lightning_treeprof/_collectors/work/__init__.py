"""Counts the FLOPs and bytes of a step, and the least time that the device needs for them."""
