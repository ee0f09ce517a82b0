"""Measurements of the optimizers. Run each with `python -m benchmarks.NAME`."""
