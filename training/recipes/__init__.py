"""Recipes: what is optimized, and how."""
