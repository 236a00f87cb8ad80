"""Sending files to the Hub as one commit, in place of those that we sent before and no others."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import httpx

from ..errors import PrismeError
from ..storage import FORMAT, replacing, require_empty

logger = logging.getLogger(__name__)

Files = dict[str, Path | bytes]  # by their path in the repository
LISTING = "prisme_files.json"  # in a repository: the files of its last publication
CARD = "README.md"
_OUR_CARD = "PRISME_CARD.md"  # beside a card that someone else wrote
_KEPT_CARD = "README.kept-"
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


def write_files(files: Files, folder: Path) -> None:
    require_empty(folder)
    with replacing(folder) as scratch:
        for name, content in files.items():
            (scratch / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (scratch / name).write_bytes(content)
            else:
                shutil.copyfile(content, scratch / name)


def require_token(token: str | None) -> str:
    if not (token := token or get_token()):
        raise PrismeError("no Hub token: run `hf auth login`, or set HF_TOKEN")
    return token


def upload(files: Files, repo_id: str, repo_type: str, private: bool, token: str) -> str:
    """Returns the commit's address. A failure leaves the repository's files as they were.

    What an earlier publication wrote and this one lacks is removed, or it could still be loaded.
    """
    api = HfApi(token=token)
    try:
        repo = api.create_repo(repo_id, repo_type=repo_type, private=private or None, exist_ok=True)
        found: Any = api.repo_info(repo.repo_id, repo_type=repo_type)
        if private and not found.private:
            raise PrismeError(
                f"{repo.repo_id} exists and is public; make it private on the Hub first"
            )

        def read(name: str) -> bytes:
            where = {"repo_type": repo_type, "revision": found.sha}
            return Path(api.hf_hub_download(repo.repo_id, name, **where)).read_bytes()

        present = {file.rfilename for file in found.siblings or ()}
        files = with_listing(_keeping_card(files, repo_type, present, read))
        operations: list[Any] = [CommitOperationAdd(*file) for file in files.items()]
        operations += map(CommitOperationDelete, stale_files(repo.repo_id, present, files, read))
        message = "Publish with prisme-hf"
        commit = api.create_commit(
            repo.repo_id, operations, commit_message=message, repo_type=repo_type
        )
    except (HfHubHTTPError, httpx.HTTPError, RuntimeError, ConnectionError) as error:
        raise _explain(error, repo_id) from None
    return commit.commit_url


def _explain(error: BaseException, repo_id: str) -> PrismeError:
    cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    # The Xet client, which sends large files, has the status only in its message.
    if not status and (named := re.search(r"\b(401) Unauthorized|\b(403) Forbidden", str(cause))):
        status = int(named[1] or named[2])
    if status == 401:
        return PrismeError("the Hub rejected the token; run `hf auth login` with a valid one")
    if status == 403:
        return PrismeError(f"no permission to write to {repo_id}; use a write token of its owner")
    reason = f"the Hub answered {status}" if status else str(cause).strip().split("\n")[0]
    return PrismeError(
        f"the upload to {repo_id} failed ({reason}); nothing was committed, so try again"
    )


def with_listing(files: Files) -> Files:
    """The card's hash lets the next publication see whether anyone has edited it."""
    card = files.get(CARD)
    listing = {
        "format": FORMAT,
        "files": sorted(name for name in files if not name.startswith(_KEPT_CARD)),
        "card_sha256": hashlib.sha256(card).hexdigest() if isinstance(card, bytes) else None,
    }
    return files | {LISTING: json.dumps(listing, indent=2).encode() + b"\n"}


def _keeping_card(
    files: Files, repo_type: str, present: set[str], read: Callable[[str], bytes]
) -> Files:
    """A card that we did not write, or that has been edited since, is never lost."""
    if CARD not in present or (theirs := read(CARD)) == files[CARD]:
        return files
    digest = hashlib.sha256(theirs).hexdigest()
    if LISTING in present and digest.encode() in read(LISTING):
        return files
    if repo_type == "dataset":  # whose card says which files are which split, so it must be ours
        kept = f"{_KEPT_CARD}{digest[:8]}.md"
        logger.info(f"the repository's own {CARD} is kept as {kept}")
        return files | {kept: theirs}
    logger.info(f"the repository's own {CARD} stays as it is; the new card is {_OUR_CARD}")
    return {_OUR_CARD if name == CARD else name: content for name, content in files.items()}


def stale_files(
    repo_id: str, present: set[str], sent: Collection[str], read: Callable[[str], bytes]
) -> list[str]:
    """What the last publication wrote and this one lacks. Anyone else's model is refused."""
    ours = {LISTING, CARD, *(name for name in sent if name.startswith(_KEPT_CARD))}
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
    return sorted((present & ours) - {*sent, CARD})


def _is_loaded(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _LOADED)
