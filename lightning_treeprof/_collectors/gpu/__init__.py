"""GPU time on sampled steps."""
