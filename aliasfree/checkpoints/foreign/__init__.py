"""Readers of other programs' checkpoints. Each converts plain data, which `unpickle` has read, to our networks."""
