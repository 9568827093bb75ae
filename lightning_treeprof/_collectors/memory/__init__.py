"""Who holds memory when a step peaks or fails, and how it grows from step to step."""
