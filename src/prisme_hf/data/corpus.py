"""The language corpus: streamed, deduplicated, split by content, and stored as token ids."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from ..errors import PrismeError, unknown
from ..protocol.seal import Protocol
from ..schema import Section
from ..storage import exclusive, read_json, remove_partials, replacing, sha256_file, write_json
from ..terminal import progress
from .documents import DocumentSource
from .tokenizer import SMALLEST_VOCABULARY, train_tokenizer

PARTS = ("train", "val", "test")
MANIFEST = "manifest.json"
PROGRESS = "progress.json"
HASHES = "hashes.bin"  # of the documents kept so far; deleted at the end
HASH_BYTES = 16
BLOCK_CHARACTERS = 4_000_000  # encoded, written and made durable together

Document = tuple[bytes, str]  # (content hash, text)


class CorpusSpec(Section):
    source: str
    subset: str | None = None
    revision: str | None = None
    column: str = "text"
    licence: str = "unknown"
    max_tokens: int | None = Field(None, ge=1)  # over all three parts
    tokenizer_characters: int = Field(500_000_000, ge=1)


def part_of(digest: bytes) -> str:
    """98 / 1 / 1 % by content, so that a document's part never depends on its neighbours."""
    return {98: "val", 99: "test"}.get(int.from_bytes(digest[:8]) % 100, "train")


def build_corpus(
    folder: Path, spec: CorpusSpec, tokenizer: str | int, extra_texts: Sequence[str] = ()
) -> dict[str, Any]:
    """Write `<part>.bin`, `tokenizer/` and the manifest, or go on where an earlier call stopped.

    `tokenizer` is a pretrained one's name, or the vocabulary size of one to train on the train
    part and `extra_texts`.
    """
    settings = {"spec": spec.model_dump(), "tokenizer": tokenizer}
    source = DocumentSource(spec.source, spec.subset, spec.column)
    with exclusive(folder):
        remove_partials(folder)
        stored = next((folder / n for n in (MANIFEST, PROGRESS) if (folder / n).exists()), None)
        state = read_json(stored) if stored else _begin(folder, settings, source, spec.revision)
        if state.get("settings") != settings:
            raise PrismeError(f"{folder} holds a corpus with other settings; choose a new folder")
        if stored and stored.name == MANIFEST:
            return state
        if stored and source.revision(state["revision"]) != state["revision"]:
            raise PrismeError(f"{spec.source} has changed since {folder} was begun")
        if not (folder / "tokenizer").exists():
            texts = _tokenizer_texts(source.documents(state["revision"]), spec.tokenizer_characters)
            with replacing(folder / "tokenizer") as scratch:
                _make_tokenizer(tokenizer, chain(texts, extra_texts)).save_pretrained(scratch)
        try:
            _encode(folder, spec, source, state)
        except OSError as error:
            raise PrismeError(f"the corpus stopped, and can be resumed: {error}") from error
        for part in PARTS:
            state["parts"][part]["sha256"] = sha256_file(folder / f"{part}.bin")
        state |= {"licence": spec.licence, "source": spec.source}
        write_json(folder / MANIFEST, state)
        for name in (PROGRESS, HASHES):
            (folder / name).unlink()
    return state


def open_part(folder: Path, part: str, protocol: Protocol | None = None) -> NDArray[np.integer]:
    """A part's token ids, memory-mapped. `test` opens only if the seal allows."""
    if part not in PARTS:
        raise unknown("corpus part", part, PARTS)
    manifest = read_json(folder / MANIFEST)
    path = folder / f"{part}.bin"
    if part == "test":
        (protocol or Protocol()).authorise(path.name, sha256_file(path))
    dtype = np.dtype(manifest["dtype"])
    tokens = manifest["parts"][part]["tokens"]
    if path.stat().st_size != tokens * dtype.itemsize:
        raise PrismeError(f"{path} is not the size that {MANIFEST} gives; rebuild the corpus")
    return np.memmap(path, dtype, "r") if tokens else np.zeros(0, dtype)


def _begin(
    folder: Path, settings: dict[str, Any], source: DocumentSource, revision: str | None
) -> dict[str, Any]:
    if any((folder / name).exists() for name in ("tokenizer", *(f"{p}.bin" for p in PARTS))):
        raise PrismeError(f"{folder} already holds other data; choose a new folder")
    state = {
        "settings": settings,
        "revision": source.revision(revision),
        "documents_read": 0,  # repeats and empty documents included
        "parts": {part: {"documents": 0, "tokens": 0} for part in PARTS},
    }
    write_json(folder / PROGRESS, state)
    return state


def _make_tokenizer(tokenizer: str | int, texts: Iterable[str]) -> PreTrainedTokenizerBase:
    if isinstance(tokenizer, str):
        return AutoTokenizer.from_pretrained(tokenizer)
    return train_tokenizer(texts, max(tokenizer, SMALLEST_VOCABULARY))


def _fresh(texts: Iterable[str], seen: set[bytes]) -> Iterator[tuple[int, Document]]:
    """Each new document, with the count of documents read so far."""
    for read, text in enumerate(texts, 1):
        raw = text.encode(errors="replace")  # a stray surrogate would stop the tokenizer
        digest = hashlib.sha256(raw).digest()[:HASH_BYTES]
        if digest not in seen and text.strip():
            seen.add(digest)
            yield read, (digest, raw.decode())


def _tokenizer_texts(texts: Iterable[str], characters: int) -> Iterator[str]:
    for _, (digest, text) in _fresh(texts, set()):
        if part_of(digest) == "train":
            yield text
            if (characters := characters - len(text)) <= 0:
                return


def _blocks(documents: Iterable[tuple[int, Document]]) -> Iterator[list[tuple[int, Document]]]:
    block = []
    size = 0
    for entry in documents:
        block.append(entry)
        if (size := size + len(entry[1][1])) >= BLOCK_CHARACTERS:
            yield block
            block = []
            size = 0
    if block:
        yield block


def _encode(folder: Path, spec: CorpusSpec, source: DocumentSource, state: dict[str, Any]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
    backend = tokenizer.backend_tokenizer
    backend.encode_special_tokens = True  # a document that spells out EOS does not end there
    backend.no_truncation()
    backend.no_padding()
    dtype = np.dtype("<u2" if len(tokenizer) <= 2**16 else "<u4")
    state |= {"dtype": dtype.name, "vocab_size": len(tokenizer)}
    parts = state["parts"]
    skipped = state["documents_read"]

    def room() -> float:
        return (spec.max_tokens or np.inf) - sum(part["tokens"] for part in parts.values())

    with ExitStack() as stack:
        sizes = {f"{name}.bin": part["tokens"] * dtype.itemsize for name, part in parts.items()}
        sizes[HASHES] = HASH_BYTES * sum(part["documents"] for part in parts.values())
        files = {name: stack.enter_context((folder / name).open("a+b")) for name in sizes}
        for name, size in sizes.items():
            if (folder / name).stat().st_size < size:
                raise PrismeError(f"{folder / name} is shorter than {PROGRESS} says; start anew")
            files[name].truncate(size)  # whatever was written after the last durable block
        files[HASHES].seek(0)
        seen = set(iter(lambda: files[HASHES].read(HASH_BYTES), b""))
        blocks = _blocks(_fresh(source.documents(state["revision"], skipped), seen))
        # The next block is read and hashed while this one is encoded, which frees the GIL.
        reader = stack.enter_context(ThreadPoolExecutor(1))
        upcoming: Future[list[tuple[int, Document]]] = reader.submit(next, blocks, [])
        bar = stack.enter_context(progress("corpus", unit=" tokens", unit_scale=True))
        while room() > 0 and (block := upcoming.result()):
            upcoming = reader.submit(next, blocks, [])
            texts = [text for _, (_, text) in block]
            encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
            for (read, (digest, _)), encoding in zip(block, encodings, strict=True):
                ids = np.array([*encoding.ids, tokenizer.eos_token_id], dtype)
                name = part_of(digest)
                files[f"{name}.bin"].write(ids.tobytes())
                files[HASHES].write(digest)
                parts[name]["documents"] += 1
                parts[name]["tokens"] += len(ids)
                state["documents_read"] = skipped + read
                if room() <= 0:
                    break
            for file in files.values():
                file.flush()
                os.fsync(file.fileno())
            write_json(folder / PROGRESS, state)
            bar.update(sum(part["tokens"] for part in parts.values()) - bar.n)
    if not parts["train"]["documents"]:
        raise PrismeError(f"{spec.source} holds no documents to train on")
