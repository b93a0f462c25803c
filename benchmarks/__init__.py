"""op-builder beside its peers, in one run: `python -m benchmarks`. docs/performance.md has the method."""
