"""Writing files so that a crash leaves the old one or the new one, and never half of either."""

import hashlib
import json
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from .errors import PrismeError

# The version of every stored format outside model/. Raising it needs a migration.
FORMAT = 1
MANIFEST = "manifest.json"  # written last of what a run keeps of its task
_SWITCH = ".switch"  # in a folder whose files are being replaced together


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path; the file or new folder written there becomes `path` in one step."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        for file in scratch.rglob("*") if scratch.is_dir() else [scratch]:
            if file.is_file():
                with file.open("r+b") as handle:
                    os.fsync(handle.fileno())
                if file.suffix == ".safetensors" or path.suffix == ".safetensors":
                    file.chmod(_mode_of_new_files(path.parent))  # safetensors writes them as 0600
        if scratch.is_dir() and path.is_dir():
            path.rmdir()  # Windows replaces no folder, not even an empty one
        scratch.replace(path)
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise PrismeError(f"could not write {path}: {reason}") from error
    finally:
        _remove(scratch)


def _mode_of_new_files(folder: Path) -> int:
    """What the umask gives, which cannot be read without changing it for every thread."""
    probe = folder / f".{uuid.uuid4().hex[:8]}.partial"
    probe.touch()
    try:
        return stat.S_IMODE(probe.stat().st_mode)
    finally:
        probe.unlink()


@contextmanager
def move_into(folder: Path, last: str) -> Iterator[Path]:
    """Yield a scratch folder whose files then join `folder`. Once `last` is there, all are."""
    scratch = folder / f".{uuid.uuid4().hex[:8]}.partial"
    try:
        with replacing(scratch) as staging:
            yield staging
        for file in sorted(scratch.iterdir(), key=lambda file: file.name == last):
            file.replace(folder / file.name)
    finally:
        _remove(scratch)


@contextmanager
def replacing_together(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder whose files then replace those of `folder`, all in one step.

    Each file first becomes a link to a copy of itself, by way of one shared link. Turning that
    link to the new files is the step. The caller must hold the folder's lock.
    """
    _end_switch(folder)
    switch = folder / _SWITCH
    try:
        with replacing(switch / "new") as scratch:
            scratch.mkdir()
            yield scratch
        names = [file.name for file in (switch / "new").iterdir()]
        with replacing(switch / "old") as old:
            old.mkdir()
            for name in (name for name in names if (folder / name).exists()):
                shutil.copyfile(folder / name, old / name)
        try:
            _link(switch / "current", "new")
            _link(switch / "current", "old")
        except OSError:  # some file systems have no links, and Windows cannot turn one to a folder
            for name in names:
                (switch / "new" / name).replace(folder / name)
            return
        for name in names:
            _link(folder / name, f"{_SWITCH}/current/{name}")
        _link(switch / "current", "new")
    finally:
        _end_switch(folder)


def _link(path: Path, target: str) -> None:
    scratch = path.with_name(f".{uuid.uuid4().hex[:8]}.partial")
    scratch.symlink_to(target)
    scratch.replace(path)


def _end_switch(folder: Path) -> None:
    """Put the files that the links now lead to in the links' places."""
    for path in list(folder.iterdir()):
        if path.is_symlink() and path.readlink().parts[0] == _SWITCH:
            with suppress(FileNotFoundError):
                (folder / path.readlink()).replace(path)
            if path.is_symlink():  # to a file that only the other side has
                path.unlink()
    _remove(folder / _SWITCH)


def remove_partials(folder: Path) -> None:
    """Clear what a killed writer left behind. The caller must hold the folder's lock."""
    for scratch in list(folder.rglob(".*.partial")):
        _remove(scratch)
    _end_switch(folder)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **content}, indent=2, allow_nan=False) + "\n")


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))


def read_json(path: Path) -> dict[str, Any]:
    """Read what `write_json` wrote."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise PrismeError(f"{path} does not exist") from None
    except ValueError as error:
        raise PrismeError(f"{path} is damaged: {error}") from None
    check_format(content.pop("format", None) if isinstance(content, dict) else None, path)
    return content


def read_json_if_any(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def check_format(found: object, path: Path) -> None:
    if found is None:
        raise PrismeError(f"{path} was not written by prisme-hf: it has no format version")
    if found != FORMAT:
        raise PrismeError(f"{path} has format {found}, but this prisme-hf reads {FORMAT}; upgrade")


def sha256_file(path: Path) -> str:
    with path.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()


def sha256_json(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def next_numbered(folder: Path) -> Path:
    """The first of `folder/1`, `folder/2` and so on that does not exist."""
    return next(path for number in count(1) if not (path := folder / str(number)).exists())


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PrismeError(f"{folder} already holds other files; choose a new or empty folder")


@contextmanager
def exclusive(folder: Path, wait_seconds: float = 0) -> Iterator[None]:
    """Hold a folder's lock. The system frees it when its holder dies, on whichever node."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=wait_seconds)
    except Timeout:
        raise PrismeError(f"another process is working in {folder}; let it finish") from None
    try:
        yield
    finally:
        lock.release()
