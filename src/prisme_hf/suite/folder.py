"""A suite on disk: `<split>.jsonl` for the open splits, and `manifest.json` for all of them."""

import json
from pathlib import Path
from typing import Any

from ..errors import PrismeError, unknown
from ..migrate import FORMAT_1_SUITE, without_implied
from ..protocol.seal import Protocol
from ..storage import MANIFEST, read_json, replacing, sha256_file, write_json
from ..terminal import progress
from .generate import Item, canonical_lines, generate_split, generate_splits
from .splits import SPLIT_NAMES, SuiteSpec, is_test

SUITE_VERSION = 1


def write_suite(folder: Path, spec: SuiteSpec, protocol: Protocol | None = None) -> dict[str, Any]:
    """Build the suite. Test rows are written only if a protocol is given, and it is unsealed."""
    earlier = folder / MANIFEST
    stored = without_implied(spec.model_dump(mode="json"), FORMAT_1_SUITE)
    if earlier.exists() and read_json(earlier).get("spec") != stored:
        raise PrismeError(f"{folder} holds other data; choose a new folder")
    summaries = {}
    for split in progress("suite", generate_splits(spec), total=len(SPLIT_NAMES)):
        summaries[split.name] = split.summary
        if is_test(split.name):
            if protocol is None or protocol.state != "unsealed":
                continue
            protocol.authorise(split.name, split.summary["sha256"])
        path = folder / f"{split.name}.jsonl"
        if path.exists() and sha256_file(path) != split.summary["sha256"]:
            raise PrismeError(f"{path} holds other data; move it, or choose a new folder")
        with replacing(path) as scratch:
            scratch.write_bytes(b"".join(canonical_lines(split.items)))
    manifest = {"suite_version": SUITE_VERSION, "spec": stored, "splits": summaries}
    write_json(folder / MANIFEST, manifest)
    return manifest


def read_split(folder: Path, split: str, protocol: Protocol | None = None) -> list[Item]:
    """One split, checked against the manifest. A test split is regenerated, if the seal allows."""
    if split not in SPLIT_NAMES:
        raise unknown("split", split, SPLIT_NAMES)
    manifest = read_json(folder / MANIFEST)
    if is_test(split):
        protocol = protocol or Protocol()
        protocol.require_unsealed(split)
        generated = generate_split(SuiteSpec(**manifest["spec"]), split)
        protocol.authorise(split, generated.summary["sha256"])
        return generated.items
    path = folder / f"{split}.jsonl"
    if sha256_file(path) != manifest["splits"][split]["sha256"]:
        raise PrismeError(f"{path} does not match its hash in {MANIFEST}; delete it and rebuild")
    with path.open("rb") as lines:
        return [json.loads(line) for line in lines]
