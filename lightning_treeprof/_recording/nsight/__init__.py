"""NVTX ranges, and the switch that NVIDIA's profilers obey."""
