"""Exactly which files are published. Anything not listed here stays at home."""

import io
import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import datasets

from .. import model
from ..errors import PrismeError
from ..protocol.seal import Protocol
from ..storage import read_json
from ..tasks.suite.builder import FEATURES
from ..tasks.suite.folder import MANIFEST, read_split
from ..tasks.suite.generate import hash_items
from ..tasks.suite.splits import SPLIT_NAMES, is_test
from .cards import suite_card

Files = dict[str, Path | bytes]  # by their path in the repository

_SETTINGS = ("config", "adapter_config", "generation_config", "tokenizer_config", "prompting")
_AS_THEY_ARE = (
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "tokenizer.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_LOCAL_KEYS = ("_name_or_path", "name_or_path", "tokenizer_file", "vocab_file", "merges_file")
_LOCAL_KEYS += ("is_local", "local_files_only", "cache_dir", "token")  # type: ignore[assignment]


def is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name).exists()


def is_ours(name: str) -> bool:
    """Whether publishing could have written a file of this name."""
    patterns = [*_AS_THEY_ARE, *(f"{settings}.json" for settings in _SETTINGS)]
    patterns += [f"data/{split}.parquet" for split in SPLIT_NAMES]
    patterns += [path.name for path in _model_code()]
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def model_files(folder: Path, base_model: str | None) -> Files:
    files: Files = {
        path.name: path for pattern in _AS_THEY_ARE for path in sorted(folder.glob(pattern))
    }
    if not any(name.endswith(".safetensors") for name in files):
        raise PrismeError(f"{folder} holds no safetensors weights")
    for path in (folder / f"{name}.json" for name in _SETTINGS):
        if path.exists():
            settings = json.loads(path.read_bytes(), object_hook=_without_local_keys)
            if path.stem == "adapter_config":
                settings["base_model_name_or_path"] = base_model
            files[path.name] = json.dumps(settings, indent=2).encode() + b"\n"
    if "config.json" in files:  # the code that the checkpoint was saved with
        saved = (folder / path.name for path in _model_code())
        files |= {path.name: path for path in saved if path.exists()}
    return files


def _model_code() -> list[Path]:
    return sorted(Path(model.__file__).parent.glob("*.py"))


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
