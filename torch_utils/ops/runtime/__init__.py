"""Builds, caches, checks and launches the kernels of all ops, and falls back to the portable path on failure."""
