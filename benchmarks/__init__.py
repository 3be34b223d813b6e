"""Benchmarks, each with its baseline in the same process. Run one as `python -m benchmarks.NAME`."""
