"""Exactly which files are published. Anything not listed here stays at home."""

import io
import json
import re
from pathlib import Path
from typing import Any

import datasets
from transformers.dynamic_module_utils import get_relative_import_files

from ..errors import PrismeError
from ..protocol.seal import Protocol
from ..storage import read_json
from ..tasks.suite.builder import FEATURES
from ..tasks.suite.folder import MANIFEST, read_split
from ..tasks.suite.generate import hash_items
from ..tasks.suite.splits import is_test
from .cards import suite_card

Files = dict[str, Path | bytes]  # by their path in the repository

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
