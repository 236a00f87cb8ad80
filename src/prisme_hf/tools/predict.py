"""`prisme predict`: answer a file of prompts, keeping its rows and columns."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import pandas as pd

from ..data.columns import Columns
from ..data.examples import Example
from ..data.prompting import require_fit
from ..data.records import Record
from ..errors import PrismeError, unknown
from ..model.backbone import context_length
from ..scoring.generation import predict as predict_examples
from ..scoring.loading import load_system
from ..scoring.system import Dial, System
from ..storage import replacing, sha256_json
from ..tasks.sources import Source, read_source
from ..terminal import progress
from ..training.states import weights_digest

ADDED = ("prediction", "prediction_actions", "prediction_cut_short")
OUTPUT_KINDS = (".jsonl", ".csv", ".tsv")
CHUNK_ROWS = 256  # answered, and made durable, together


def predict(
    model: str | os.PathLike[str],
    data: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    budget: int | None = None,
    router: str | None = None,
    max_new_tokens: int | None = None,
    prompt_column: str | None = None,
    prompt_template: str | None = None,
    dtype: str | None = None,
) -> list[dict[str, Any]]:
    """The rows of `data` in order, each with its greedy answer and the actions spent on it.

    They go to `out` too, if it is given; then the same call goes on where it stopped.
    """
    path = Path(out) if out else None
    if path and path.suffix.lower() not in OUTPUT_KINDS:
        raise unknown(f"kind of file {path}:", path.suffix, OUTPUT_KINDS)
    if path and path.exists():
        raise PrismeError(f"{path} already exists; delete it, or choose another name")
    system = load_system(model, dtype)
    dial = system.dial(router, budget)
    if max_new_tokens:
        system = replace(system, prompting=replace(system.prompting, max_new_tokens=max_new_tokens))
    columns = Columns(prompt_column, None, prompt_template, has_answers=False)
    columns = columns.or_template(system.prompting.prompt_template)
    records = read_source(data, columns)
    _require_room(records)
    examples = columns.to_examples(records)
    lengths = system.prompting.encode(system.tokenizer, examples).lengths
    require_fit(examples, lengths.tolist(), context_length(system.backbone))

    journal = path and _journal_of(path, system, dial, examples)
    answers = _answer_all(system, dial, examples, journal)
    rows = [
        record.as_written() | dict(zip(ADDED, answer, strict=True))
        for record, answer in zip(records, answers, strict=True)
    ]
    if path and journal:
        _write(path, rows)
        journal.unlink()
    return rows


def _require_room(records: Sequence[Record]) -> None:
    for record in records:
        if taken := record.as_written().keys() & ADDED:
            raise PrismeError(f"{record.where}: the column {min(taken)} would be overwritten")


def _journal_of(out: Path, system: System, dial: Dial, examples: Sequence[Example]) -> Path:
    """Named after all that decides the answers, so that no other job can take it up."""
    settings = system.model.config.editor_settings() if system.thinks else None
    asked = [example.as_item() for example in examples]
    key = sha256_json(
        [weights_digest(system.model), settings, asdict(system.prompting), dial, asked]
    )
    out.parent.mkdir(parents=True, exist_ok=True)
    return out.with_name(f"{out.name}.{key[:12]}.unfinished")


def _answer_all(
    system: System, dial: Dial, examples: Sequence[Example], journal: Path | None
) -> list[list[Any]]:
    answers = _read_journal(journal) if journal and journal.exists() else []
    with progress("answering", total=len(examples), initial=len(answers)) as bar:
        while chunk := examples[len(answers) : len(answers) + CHUNK_ROWS]:
            new = [
                [
                    system.prompting.answer_proper(p.text or "").strip(),
                    p.actions + (p.stop_actions or 0),
                    p.cut_short,
                ]
                for p in predict_examples(system, chunk, [dial], label="")[dial]
            ]
            if journal:
                with journal.open("a") as lines:
                    lines.write(json.dumps(new) + "\n")
            answers += new
            bar.update(len(new))
    return answers


def _read_journal(journal: Path) -> list[list[Any]]:
    """It has a line for each chunk. One that a kill cut short is dropped."""
    whole, newline, _ = journal.read_bytes().rpartition(b"\n")
    os.truncate(journal, len(whole + newline))
    return [answer for line in whole.splitlines() for answer in json.loads(line)]


def _write(path: Path, rows: list[dict[str, Any]]) -> None:
    def as_json(value: Any) -> str:
        return json.dumps(value, ensure_ascii=False, default=str)

    with replacing(path) as scratch:
        if path.suffix.lower() == ".jsonl":
            lines = "".join(as_json(row) + "\n" for row in rows)
            scratch.write_text(lines, "utf-8", errors="backslashreplace")
        else:
            flat = [
                {k: as_json(v) if isinstance(v, list | dict) else v for k, v in row.items()}
                for row in rows
            ]
            cells = pd.DataFrame(flat, dtype=object)  # or a column with a gap would become floats
            cells.to_csv(scratch, sep="\t" if path.suffix.lower() == ".tsv" else ",", index=False)
