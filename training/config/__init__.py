"""The options of a run, its presets, and their resolution to a configuration."""
