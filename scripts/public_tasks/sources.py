"""Reads the files of public git repositories, each at a pinned commit."""

import csv
import io
import json
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple


class SourceError(Exception):
    """A repository, or a file in it, could not be had."""


class Repository(NamedTuple):
    name: str  # OWNER/NAME
    commit: str


class Sources(NamedTuple):
    """A folder of clones, named OWNER+NAME. One that is missing is fetched when first read."""

    folder: Path
    host: str = "https://github.com"

    def text(self, repository: Repository, path: str) -> str:
        clone = self.folder / repository.name.replace("/", "+")
        if not clone.exists():
            fetch_commit(f"{self.host}/{repository.name}", repository.commit, clone)
        return git(clone, "cat-file", "blob", f"{repository.commit}:{path}")

    def json(self, repository: Repository, path: str) -> Any:
        return json.loads(self.text(repository, path))

    def json_lines(self, repository: Repository, path: str) -> list[Any]:
        # `splitlines` would also cut at the Unicode line separators that a JSON string may hold.
        lines = self.text(repository, path).split("\n")
        return [json.loads(line) for line in lines if line.strip()]

    def csv(self, repository: Repository, path: str) -> list[dict[str, str]]:
        return list(csv.DictReader(io.StringIO(self.text(repository, path))))


def fetch_commit(url: str, commit: str, clone: Path) -> None:
    """Without history. The clone gets its name last, so a broken download leaves nothing."""
    clone.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=clone.parent) as scratch:
        unfinished = Path(scratch, clone.name)
        unfinished.mkdir()
        git(unfinished, "init", "--bare")
        git(unfinished, "fetch", "--depth=1", url, f"{commit}:refs/heads/pinned")
        unfinished.rename(clone)


def git(folder: Path, *arguments: str) -> str:
    try:
        done = subprocess.run(["git", "-C", folder, *arguments], capture_output=True)
    except FileNotFoundError:
        raise SourceError("Install git, which reads the sources.") from None
    if done.returncode:
        reason = done.stderr.decode(errors="replace").strip()
        raise SourceError(f"`git {' '.join(arguments)}` failed in {folder}:\n{reason}")
    return done.stdout.decode()
