"""Where time is measured, and under `sums` added up. Its product is one `Record` per epoch."""
