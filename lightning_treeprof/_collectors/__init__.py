"""What looks closely at sampled steps and windows. `base.py` has the interface; `registry.py` the list."""
