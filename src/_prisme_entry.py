"""The `prisme` command's entry point.

It lives outside the package so that `prisme_hf` can tell when the command line imports it, and
leave torch unloaded until a command needs it.
"""

from prisme_hf.cli import main

__all__ = ["main"]
