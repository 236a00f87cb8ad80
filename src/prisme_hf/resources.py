"""Where the presets, the draft protocol and the card templates are."""

from pathlib import Path

_PACKAGE = Path(__file__).parent


def bundled(folder: str) -> Path:
    """One of the repository's top-level folders, which a wheel carries inside the package."""
    in_wheel = _PACKAGE / "_bundled" / folder
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parents[1] / folder
