"""Configs, the stage plan, the run folder, decisions and the report; `fit` and `trace` too."""
