"""Speed, memory and accuracy measurements: `python -m benchmarks`. docs/performance.md has the method."""
