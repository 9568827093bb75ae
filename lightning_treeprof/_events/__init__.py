"""Where time is measured and added up: one event log, and one reducer."""
