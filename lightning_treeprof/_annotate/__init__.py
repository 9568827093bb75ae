"""What users write in their code: regions, timed functions and iterators, settings."""
