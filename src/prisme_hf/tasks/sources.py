"""Examples from a file, a folder, a Hub dataset, the suite, or rows in memory.

`datasets` is imported only for the sources that need it, so that a bad file is refused at once.
"""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ..data.columns import Columns
from ..data.examples import Example
from ..data.files import KINDS, kind_of, read_path
from ..data.records import Record, arrow_records, each_question, make_record, within_limit
from ..data.splits import Purpose, listed, names_for, records_for
from ..errors import PrismeError

Source = str | os.PathLike[str] | Iterable[Mapping[str, Any]]
IN_MEMORY = "rows"  # what a config records of such a source


def read_examples(
    source: Source, columns: Columns | None = None, purpose: Purpose = "training"
) -> list[Example]:
    """Read a path, `suite[:SPLIT]`, a Hub dataset `OWNER/NAME[:CONFIG[:SPLIT]]`, or rows."""
    columns = columns or Columns()
    return columns.to_examples(read_records(source, columns, purpose), purpose)


def read_records(source: Source, columns: Columns, purpose: Purpose) -> list[Record]:
    name = source if isinstance(source, str | Path) else "the data"
    records = _records_of(source, columns, purpose)
    records = within_limit(name, (row for record in records for row in each_question(record)))
    if not records:
        raise PrismeError(f"{name} has no examples")
    # `predict` answers every row of a table, whichever split a column puts it in.
    return records_for(purpose, records, name) if columns.has_answers else records


def source_name(source: Source) -> str:
    """What a config records: a name that works from any folder."""
    if not isinstance(source, str | os.PathLike):
        return IN_MEMORY
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else os.fspath(source)


def is_local(name: str) -> bool:
    """Whether it names plain files, and not the suite or what `datasets` loads."""
    path = Path(name).expanduser()
    repo, _ = _split_at_colon(name)
    if path.is_file():
        return True
    if repo == "suite":
        return False
    if path.is_dir():
        return not _is_dataset_repository(path)
    if not Path(repo).is_dir() and (kind_of(path) in KINDS or repo.count("/") != 1):
        raise PrismeError(f"no such file: {name} (a Hub dataset is named OWNER/NAME)")
    return False


def _records_of(source: Source, columns: Columns, purpose: Purpose) -> list[Record]:
    if not isinstance(source, str | os.PathLike):
        return _in_memory("the data", source, columns, purpose)
    name = os.fspath(source)
    if is_local(name):
        return read_path(Path(name).expanduser(), columns.is_header, columns.encoding, purpose)
    import datasets

    from ..suite.builder import load_suite

    repo, rest = _split_at_colon(name)
    config, _, split = rest.partition(":")
    if repo == "suite":
        rows = load_suite(rest or ("train" if purpose == "training" else "dev_iid"))
    else:
        rows = datasets.load_dataset(repo, config or None, split=split or None)
    return _in_memory(name, rows, columns, purpose)


def _split_at_colon(name: str) -> tuple[str, str]:
    """At the first one that is not a Windows drive's."""
    drive, rest = os.path.splitdrive(name)
    repo, _, rest = rest.partition(":")
    return drive + repo, rest


def _is_dataset_repository(folder: Path) -> bool:
    """Whether a card says which files make up which config and split."""
    card = folder / "README.md"
    return card.exists() and b"\nconfigs:" in card.read_bytes()


def _in_memory(name: str, rows: Any, columns: Columns, purpose: Purpose) -> list[Record]:
    import datasets

    if isinstance(rows, Mapping):  # of splits, such as a DatasetDict
        splits = [
            split for split in rows if not (columns.has_answers and _hides_labels(rows[split]))
        ]
        chosen = names_for(purpose, splits, name)
        usual = [split for split in chosen if split in ("train", "validation", "test")]
        if len(usual or chosen) > 1:
            raise PrismeError(
                f"{name} has several splits for {purpose} ({listed(chosen)}); "
                "name one, as in OWNER/NAME:CONFIG:SPLIT"
            )
        rows = rows[(usual or chosen)[0]]
    if isinstance(rows, datasets.Dataset):
        return list(arrow_records(name, rows.with_format("arrow")[:]))
    records = (make_record(f"{name}, row {n}", row.items()) for n, row in enumerate(rows, 1))
    return within_limit(name, records)


def _hides_labels(split: Any) -> bool:
    """The Hub writes -1 for every label of a test split whose labels are not public."""
    features = getattr(split, "features", None) or {}
    classes = (name for name, feature in features.items() if hasattr(feature, "int2str"))
    return any(split.unique(name) == [-1] for name in classes)
