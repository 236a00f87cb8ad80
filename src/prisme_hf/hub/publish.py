"""`prisme publish`: a model, an adapter or the suite, with a card filled from its real results."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub.utils import validate_repo_id

from ..data import prompting
from ..errors import PrismeError
from ..protocol.seal import Protocol
from ..storage import read_json
from ..study.folder import SCORES, TRAINING
from ..tasks.suite.folder import MANIFEST
from .cards import model_card
from .files import Files, is_hub_name, model_files, suite_files
from .remote import LISTING, listing
from .upload import require_token, upload, write_files


def push_to_hub(
    source: Any,
    repo_id: str,
    *,
    tokenizer: Any = None,
    private: bool = False,
    token: str | None = None,
    base_model: str | None = None,
    licence: str | None = None,
    protocol: str | os.PathLike[str] | None = None,
    dry_run: str | os.PathLike[str] | None = None,
) -> str:
    """Publish a folder, or a loaded model with its `tokenizer`. Returns where it went.

    `dry_run` names a folder that gets exactly what would be uploaded.
    """
    validate_repo_id(repo_id)
    token = "" if dry_run else require_token(token)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (
            Path(source)
            if isinstance(source, str | os.PathLike)
            else _saved(source, tokenizer, Path(scratch))
        )
        is_suite = "suite_version" in _read(folder / MANIFEST)
        if is_suite:
            files = suite_files(folder, repo_id, Protocol(protocol))
        else:
            files = _model_with_card(folder, repo_id, base_model, licence)
        files[LISTING] = listing(files)
        if dry_run:
            write_files(files, Path(dry_run))
            return os.fspath(dry_run)
        return upload(files, repo_id, "dataset" if is_suite else "model", private, token)


def _saved(model: Any, tokenizer: Any, folder: Path) -> Path:
    if tokenizer is None:
        raise PrismeError("a model that is already loaded needs its tokenizer too")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _model_with_card(
    folder: Path, repo_id: str, base_model: str | None, licence: str | None
) -> Files:
    is_adapter = (folder / "adapter_config.json").exists()
    path = folder / ("adapter_config.json" if is_adapter else "config.json")
    config = json.loads(path.read_bytes()) if path.exists() else {}
    if "prisme_format" not in config:
        raise PrismeError(f"{folder} holds no PRISME model, PRISME adapter or suite")
    training = _read(folder / TRAINING)
    named = config.get("base_model_name_or_path") or config.get("text_config", {}).get(
        "_name_or_path"
    )
    if base_model and not is_hub_name(base_model):
        raise PrismeError(f"the base model must be a Hub name, not {base_model!r}")
    base_model = base_model or (named if named and is_hub_name(named) else None)
    if is_adapter and not base_model:
        raise PrismeError(
            "this adapter's backbone is a local folder; give its Hub name with --base-model"
        )
    corpus = training.get("data", {}).get("corpus")
    if corpus and not is_hub_name(corpus["source"]):
        corpus["source"] = "local files"
    # What was trained here from nothing is ours to license; anything else follows its backbone.
    licence = licence or (
        "apache-2.0" if training.get("data") and not training["base_model"] else None
    )
    asked = _read(folder / prompting.FILE)
    scores = _read(folder / SCORES)
    is_chat = bool(asked.get("chat"))
    card = model_card(
        repo_id,
        is_adapter,
        base_model,
        licence,
        training,
        scores,
        is_chat,
        asked.get("separator", ""),
    )
    return model_files(folder, base_model) | {"README.md": card.encode()}


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}
