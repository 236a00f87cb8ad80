"""`prisme predict`: answer a file of prompts, keeping its rows, columns and values."""

import base64
import csv
import json
import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from ..data.columns import Columns
from ..data.prompting import require_within_context
from ..data.records import Record, column_key
from ..data.rows import TokenRows
from ..errors import PrismeError, unknown
from ..model.backbone import context_length
from ..ranks import map_shared, on_first_rank, require_world_size
from ..scoring.decoding import Generation
from ..scoring.engine import Batch
from ..scoring.generation import batches_of, prefixes_for
from ..scoring.loading import load_system
from ..scoring.system import Dial, System
from ..storage import read_json, replacing, sha256_json, write_json
from ..tasks.sources import Source, read_records
from ..training.states import weights_digest

ADDED = ("prediction", "prediction_actions", "prediction_cut_short")
PROBABILITY = "prediction_probability"  # added too, by a model whose answers are labels
CHUNK_ROWS = 256  # answered by one rank, and made durable, together

Cells = dict[str, Any]

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_OUTPUT_KINDS = (".jsonl", *_DELIMITERS)
_FORMULA = re.compile(r"[=@]|[+-](?![\d.,]*%?\Z)")  # but not a signed number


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
    encoding: str | None = None,
) -> list[Cells]:
    """The rows of `data` in order, each with its greedy answer and the actions spent on it.

    They go to `out` too, if it is given; then the same call goes on where it stopped, on any
    number of ranks.
    """
    require_world_size(None)
    path = Path(out) if out else None
    if path:
        on_first_rank(partial(_require_new, path))
    if max_new_tokens is not None and max_new_tokens < 1:
        raise PrismeError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
    system = load_system(model, dtype)
    dial = system.dial(router, budget)
    if max_new_tokens:
        system = replace(system, prompting=replace(system.prompting, max_new_tokens=max_new_tokens))
    given = Columns(prompt_column, None, prompt_template, has_answers=False, encoding=encoding)
    columns = system.prompting.columns(given)
    records = read_records(data, columns, "evaluation")
    _require_room(records)
    examples = columns.to_examples(records)
    prompts = system.prompting.encode(system.tokenizer, examples)
    require_within_context(
        examples, (prompts.prompt_lengths + 1).tolist(), context_length(system.backbone)
    )

    journal = path and _journal_of(path, system, dial, prompts)
    answers = _answer_all(system, dial, prompts, journal)
    rows = [record.as_written() | cells for record, cells in zip(records, answers, strict=True)]
    if path and journal:
        on_first_rank(partial(write_rows, path, rows, generated=ADDED[0]))
        shutil.rmtree(journal, ignore_errors=True)  # by every rank, since nodes may share no disk
    return rows


def _require_room(records: Sequence[Record]) -> None:
    for record in records:
        if taken := [name for name in (*ADDED, PROBABILITY) if column_key(name) in record.fields]:
            raise PrismeError(f"{record.where}: the column {taken[0]} would be overwritten")


def _journal_of(out: Path, system: System, dial: Dial, prompts: TokenRows) -> Path:
    """A folder, named after all that decides the answers so that no other job can take it up."""
    settings = system.model.config.editor_settings() if system.thinks else None
    weights = weights_digest(system.model)
    key = sha256_json([weights, settings, asdict(system.prompting), dial, prompts.digest()])
    return out.with_name(f"{out.name}.{key[:12]}.unfinished")


def _answer_all(
    system: System, dial: Dial, prompts: TokenRows, journal: Path | None
) -> list[Cells]:
    """Each chunk's file is named after its rows, so whoever writes it writes the same answers."""
    starts = range(0, len(prompts), CHUNK_ROWS)

    def file_of(start: int) -> Path | None:
        return journal and journal / f"{start}-{start + CHUNK_ROWS}.json"

    def read_finished() -> dict[int, list[Cells]]:
        files = {start: file for start in starts if (file := file_of(start)) and file.exists()}
        return {start: read_json(file)["answers"] for start, file in files.items()}

    def answer_chunk(start: int) -> list[Cells]:
        answers = _answer(system, dial, prompts[start : start + CHUNK_ROWS])
        if file := file_of(start):
            write_json(file, {"answers": answers})
        return answers

    chunks = on_first_rank(read_finished)
    missing = [start for start in starts if start not in chunks]
    label = f"answering {len(prompts):,} rows, {CHUNK_ROWS} at a time"
    chunks |= zip(missing, map_shared(answer_chunk, missing, label), strict=True)
    return [cells for start in starts for cells in chunks[start]]


def _answer(system: System, dial: Dial, prompts: TokenRows) -> list[Cells]:
    generations = [system.ask(ids, dial, is_task=True) for ids in prompts.prompts()]
    prefixes = prefixes_for(system, prompts)
    for group in batches_of(system, prompts):
        Batch(system.backbone, [generations[row] for row in group], prefixes).finish()
    return [_cells(system, generation) for generation in generations]


def _cells(system: System, generation: Generation) -> Cells:
    text = system.answer_of(generation).strip()
    actions = sum(token.actions for token in generation.tokens)
    cells: Cells = dict(zip(ADDED, (text, actions, not generation.has_stopped), strict=True))
    return cells | ({PROBABILITY: generation.probability} if system.prompting.labels else {})


def _require_new(path: Path) -> None:
    if path.suffix.lower() not in _OUTPUT_KINDS:
        raise unknown(f"kind of file {path}:", path.suffix, _OUTPUT_KINDS)
    if path.exists() or path.is_symlink():
        raise PrismeError(f"{path} already exists; delete it, or choose another name")


def write_rows(path: Path, rows: Sequence[Cells], generated: str) -> None:
    """Whole or not at all, and never over another file. A model wrote the column `generated`."""
    with replacing(path) as scratch:
        with scratch.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if delimiter := _DELIMITERS.get(path.suffix.lower()):
                _write_table(file, rows, generated, delimiter)
            else:
                file.writelines(_as_json(row) + "\n" for row in rows)
        try:
            path.touch(exist_ok=False)  # takes the name in one step, as a check could not
        except FileExistsError:
            raise PrismeError(
                f"{path} appeared while the rows were being answered; "
                "move it away, and the same command writes the finished answers"
            ) from None


def _write_table(file: TextIO, rows: Sequence[Cells], generated: str, delimiter: str) -> None:
    names = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(file, names, delimiter=delimiter)
    writer.writeheader()
    for row in rows:
        cells = {name: _as_cell(value) for name, value in row.items()}
        if _FORMULA.match(cells[generated]):  # or a spreadsheet would run it
            cells[generated] = f"'{cells[generated]}"
        writer.writerow(cells)


def _as_cell(value: Any) -> str:
    if isinstance(value, list | tuple | dict):
        return _as_json(value)
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return "" if value is None else str(value)


def _as_json(value: Any) -> str:
    """`json.dumps` would round a number to the nearest float."""
    match value:
        case Mapping():
            pairs = (f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items())
            return f"{{{', '.join(pairs)}}}"
        case list() | tuple():
            return f"[{', '.join(map(_as_json, value))}]"
        case float() | Decimal() if Decimal(str(value)).is_finite():
            return str(value)
        case float() | Decimal() if math.isnan(value):  # a numeric column's empty cell
            return "null"
        case None | int():
            return json.dumps(value)
        case _:
            return json.dumps(_as_cell(value), ensure_ascii=False)
