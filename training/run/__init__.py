"""A run on disk: its directory, state, logs, snapshots and evaluation, and how it is resumed."""
