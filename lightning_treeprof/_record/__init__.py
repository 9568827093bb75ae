"""Where time is measured and added up. Its product is one `Record` per epoch."""
