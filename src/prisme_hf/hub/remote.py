"""What a repository already holds: which files are ours to remove, and which are in the way."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import fnmatchcase

from ..errors import PrismeError
from ..storage import FORMAT

LISTING = "prisme_files.json"  # in a repository: the files of its last publication
# Left in place, any of these could be loaded instead of ours.
_LOADED = (
    "config.json",
    "adapter_config.json",
    "adapter_model.*",
    "model*.safetensors*",
    "pytorch_model*.bin*",
)
_SIGNS = {
    "config.json": b'"prisme_format"',
    "adapter_config.json": b'"prisme_format"',
    "manifest.json": b'"suite_version"',
}


def listing(names: Collection[str]) -> bytes:
    return json.dumps({"format": FORMAT, "files": sorted(names)}, indent=2).encode() + b"\n"


def stale_files(
    repo_id: str, present: set[str], sent: Collection[str], read: Callable[[str], bytes]
) -> list[str]:
    """What the last publication wrote and this one lacks. Anyone else's model is refused."""
    ours = {LISTING, "README.md"}
    if LISTING in present:
        with suppress(ValueError, KeyError, TypeError):
            ours |= set(json.loads(read(LISTING))["files"])
    # A publication from before there were listings may be replaced, though not pruned.
    elif any(sign in read(n) for n, sign in _SIGNS.items() if n in present and n in sent):
        ours |= set(sent)
    in_the_way = [name for name in sorted(present - ours) if name in sent or _is_loaded(name)]
    if in_the_way:
        raise PrismeError(
            f"{repo_id} holds files that prisme-hf did not publish, and which would be replaced or "
            f"loaded instead ({', '.join(in_the_way[:5])}); remove them, or choose another name"
        )
    return sorted((present & ours) - set(sent))


def _is_loaded(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _LOADED)
