"""A study's settings, and reading them from presets, files and overrides."""
