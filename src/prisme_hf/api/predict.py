"""`prisme predict`: answer a file of prompts, keeping its rows, columns and values."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from ..data.columns import Columns
from ..data.examples import Messages
from ..data.prompting import require_within_context
from ..data.rows import TokenRows
from ..data.writing import Cells, require_new, require_room, write_rows
from ..errors import PrismeError
from ..evaluation.generation import batches_of, prefixes_for
from ..inference.decoding import Generation
from ..inference.engine import Batch
from ..inference.loading import Fast, load_system
from ..inference.system import Dial, System
from ..model.backbone import context_length
from ..ranks import map_shared, on_first_rank, require_world_size
from ..storage import read_json, sha256_json, write_json
from ..tasks.sources import Source, read_records
from ..training.states import weights_digest

ADDED = ("prediction", "prediction_actions", "prediction_cut_short")
PROBABILITY = "prediction_probability"  # added too, by a calibrated model; 0 if cut short
EVIDENCE = ("prediction_evidence", "prediction_span")
CHUNK_ROWS = 256  # answered by one rank, and made durable, together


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
    open_answers: bool = False,
    fast: Fast = False,
    evidence: bool = False,
) -> list[Cells]:
    """The rows of `data` in order, each with its greedy answer and the actions spent on it.

    They go to `out` too, if it is given; then the same call goes on where it stopped, on any
    number of ranks. `open_answers` holds them neither to labels nor to spans. `evidence` adds the
    sentences that each answer rests on, and the offsets of an answer that is copied.
    """
    require_world_size(None)
    path = Path(out) if out else None
    if path:
        on_first_rank(partial(require_new, path))
    if max_new_tokens is not None and max_new_tokens < 1:
        raise PrismeError(f"max_new_tokens must be at least 1, not {max_new_tokens}")
    system = load_system(model, dtype, fast=fast)
    dial = system.dial(router, budget)
    if open_answers:
        system = replace(system, prompting=system.prompting.with_open_answers())
    if max_new_tokens:
        system = replace(system, prompting=replace(system.prompting, max_new_tokens=max_new_tokens))
    given = Columns(prompt_column, None, prompt_template, has_answers=False, encoding=encoding)
    columns = system.prompting.columns(given)
    records = read_records(data, columns, "evaluation")
    require_room(records, (*ADDED, PROBABILITY, *(EVIDENCE if evidence else ())))
    examples = columns.to_examples(records)
    prompts = system.prompting.encode(system.tokenizer, examples)
    require_within_context(
        examples, (prompts.prompt_lengths + 1).tolist(), context_length(system.backbone)
    )

    texts = [example.prompt for example in examples] if evidence else []
    journal = path and _journal_of(path, system, dial, prompts, [fast, texts])
    answers = _answer_all(system, dial, prompts, texts, journal)
    rows = [record.as_written() | cells for record, cells in zip(records, answers, strict=True)]
    if path and journal:
        on_first_rank(partial(write_rows, path, rows, generated=ADDED[0]))
        shutil.rmtree(journal, ignore_errors=True)  # by every rank, since nodes may share no disk
    return rows


def _journal_of(
    out: Path, system: System, dial: Dial, prompts: TokenRows, options: list[object]
) -> Path:
    """A folder, named after all that decides the answers so that no other job can take it up."""
    settings = system.model.config.editor_settings() if system.thinks else None
    weights = weights_digest(system.model)
    decisive = [weights, settings, asdict(system.prompting), dial, prompts.digest()]
    key = sha256_json([*decisive, *filter(None, options)])
    return out.with_name(f"{out.name}.{key[:12]}.unfinished")


def _answer_all(
    system: System,
    dial: Dial,
    prompts: TokenRows,
    texts: Sequence[str | Messages],
    journal: Path | None,
) -> list[Cells]:
    """Each chunk's file is named after its rows, so whoever writes it writes the same answers."""
    starts = range(0, len(prompts), CHUNK_ROWS)

    def file_of(start: int) -> Path | None:
        return journal and journal / f"{start}-{start + CHUNK_ROWS}.json"

    def read_finished() -> dict[int, list[Cells]]:
        files = {start: file for start in starts if (file := file_of(start)) and file.exists()}
        return {start: read_json(file)["answers"] for start, file in files.items()}

    def answer_chunk(start: int) -> list[Cells]:
        chunk = slice(start, start + CHUNK_ROWS)
        answers = _answer(system, dial, prompts[chunk], texts[chunk])
        if file := file_of(start):
            write_json(file, {"answers": answers})
        return answers

    chunks = on_first_rank(read_finished)
    missing = [start for start in starts if start not in chunks]
    label = f"answering {len(prompts):,} rows, {CHUNK_ROWS} at a time"
    chunks |= zip(missing, map_shared(answer_chunk, missing, label), strict=True)
    return [cells for start in starts for cells in chunks[start]]


def _answer(
    system: System, dial: Dial, prompts: TokenRows, texts: Sequence[str | Messages]
) -> list[Cells]:
    """Given the `texts` of the prompts, with evidence."""
    generations = [system.ask(ids, dial, is_task=True) for ids in prompts.prompts()]
    generations = list(map(system.with_evidence, generations, texts)) or generations
    prefixes = prefixes_for(system, prompts)
    for group in batches_of(system, prompts):
        Batch(system.backbone, [generations[row] for row in group], prefixes).finish()
    return [_cells(system, generation) for generation in generations]


def _cells(system: System, generation: Generation) -> Cells:
    text = system.answer_of(generation).strip()
    actions = sum(token.actions for token in generation.tokens)
    cells: Cells = dict(zip(ADDED, (text, actions, not generation.has_stopped), strict=True))
    if generation.labels or generation.scaling:
        cells[PROBABILITY] = generation.probability or 0.0
    if evidence := system.evidence_of(generation):
        cells |= zip(EVIDENCE, evidence.as_json().values(), strict=True)
    return cells
