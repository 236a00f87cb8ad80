"""`prisme publish`: a model, an adapter or the suite, with a card filled from its real results.

Exactly which files are published is said here. Anything that is not listed stays at home.
"""

import io
import json
import os
import re
import tempfile
from pathlib import Path
from typing import Any

import datasets
from huggingface_hub.utils import validate_repo_id
from transformers.dynamic_module_utils import get_relative_import_files

from ..data import prompting
from ..errors import PrismeError
from ..protocol.seal import Protocol
from ..runs.folder import SCORES, TRAINING
from ..storage import read_json, read_json_if_any
from ..suite.builder import FEATURES
from ..suite.folder import MANIFEST, read_split
from ..suite.generate import hash_items
from ..suite.splits import is_test
from .cards import model_card, suite_card
from .upload import Files, require_token, upload, with_listing, write_files

_SETTINGS = ("config", "adapter_config", "generation_config", "tokenizer_config", "prompting")
_AS_THEY_ARE = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "tokenizer.json",
    "tokenizer.model*",
    "spiece.model",
    "sentencepiece*.model",
    "*.tiktoken",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
)
_LOCAL_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "vocab_file", "merges_file")
_LOCAL_KEYS += ("is_local", "local_files_only", "cache_dir", "token")  # type: ignore[assignment]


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
        is_suite = "suite_version" in read_json_if_any(folder / MANIFEST)
        if is_suite:
            files = suite_files(folder, repo_id, Protocol(protocol))
        else:
            files = _model_with_card(folder, repo_id, base_model, licence)
        if dry_run:
            write_files(with_listing(files), Path(dry_run))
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
    training = read_json_if_any(folder / TRAINING)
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
    saved = folder / prompting.FILE
    asked = prompting.Prompting.load(saved) if saved.exists() else None
    scores = read_json_if_any(folder / SCORES)
    card = model_card(repo_id, is_adapter, base_model, licence, training, scores, asked)
    return model_files(folder, base_model) | {"README.md": card.encode()}


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name).exists()


def model_files(folder: Path, base_model: str | None) -> Files:
    paths = (path for pattern in _AS_THEY_ARE for path in sorted(folder.glob(pattern)))
    files: Files = {path.relative_to(folder).as_posix(): path for path in paths}
    if not any(name.endswith(".safetensors") for name in files):
        raise PrismeError(f"{folder} holds no safetensors weights")
    for path in (folder / f"{name}.json" for name in _SETTINGS):
        if path.exists():
            settings = json.loads(path.read_bytes(), object_hook=_without_local_keys)
            if path.stem == "adapter_config":
                settings["base_model_name_or_path"] = base_model
            files[path.name] = json.dumps(settings, indent=2).encode() + b"\n"
            files |= {code.name: code for code in _code_named(settings.get("auto_map"), folder)}
    return files


def loadable_files(folder: Path) -> list[str]:
    """The names of the files that loading a model or an adapter reads."""
    return list(model_files(folder, None))


def _code_named(auto_map: Any, folder: Path) -> list[Path]:
    """The saved modules from which a model or a tokenizer loads its classes, with their imports."""
    named = (
        folder / f"{module}.py" for module in re.findall(r'"(\w+)\.\w+"', json.dumps(auto_map))
    )
    saved = [path for path in named if path.exists()]
    return [*saved, *(Path(file) for path in saved for file in get_relative_import_files(path))]


def _without_local_keys(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in _LOCAL_KEYS}


def suite_files(folder: Path, repo_id: str, protocol: Protocol) -> Files:
    """Test splits get rows only once unsealed, and only if those match the manifest's hashes."""
    manifest = read_json(folder / MANIFEST)
    is_open = protocol.state == "unsealed"
    names = [name for name in manifest["splits"] if is_open or not is_test(name)]
    files: Files = {
        MANIFEST: folder / MANIFEST,
        "README.md": suite_card(repo_id, manifest, names).encode(),
    }
    for name in names:
        items = read_split(folder, name, protocol.reading_for({"published_to": repo_id}))
        if hash_items(items) != manifest["splits"][name]["sha256"]:
            raise PrismeError(f"{name} does not match its hash in {folder / MANIFEST}")
        parquet = io.BytesIO()
        datasets.Dataset.from_list(items, FEATURES).to_parquet(parquet)
        files[f"data/{name}.parquet"] = parquet.getvalue()
    return files
