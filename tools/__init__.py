"""Benchmark, comparison, plots and checkpoint import, each run as `python -m tools.NAME`."""
