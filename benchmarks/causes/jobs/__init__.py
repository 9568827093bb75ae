"""Each file has `CASES`."""
