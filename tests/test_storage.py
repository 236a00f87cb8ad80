"""Files that are replaced together are all old or all new, wherever their writer is killed."""

import os
import shutil
from pathlib import Path

from prisme_hf.storage import remove_partials, replacing_together

OLD = {"a": "old", "b": "old", "other": "kept"}
NEW = {"a": "new", "b": "new", "c": "new", "other": "kept"}


def contents(folder):
    return {path.name: path.read_text() for path in folder.glob("[a-z]*") if path.exists()}


def replace_in(folder):
    folder.mkdir()
    for name, text in OLD.items():
        (folder / name).write_text(text)
    with replacing_together(folder) as scratch:
        for name in "abc":
            (scratch / name).write_text("new")


def test_a_kill_at_any_rename_leaves_the_old_files_or_the_new(tmp_path, monkeypatch):
    rename = os.replace
    left_by_a_kill = []

    def photograph_then_rename(source, target):
        copy = tmp_path / str(len(left_by_a_kill))
        left_by_a_kill.append(shutil.copytree(tmp_path / "model", copy, symlinks=True))
        rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", photograph_then_rename)
        replace_in(tmp_path / "model")
    seen = [contents(folder) for folder in left_by_a_kill]
    assert seen == [OLD] * seen.count(OLD) + [NEW] * seen.count(NEW) and seen[0] != seen[-1]
    for folder, before in zip([*left_by_a_kill, tmp_path / "model"], [*seen, NEW], strict=True):
        remove_partials(folder)
        assert contents(folder) == before
        assert {path.name for path in folder.iterdir() if not path.is_symlink()} == before.keys()


def test_a_file_system_without_links_still_gets_the_new_files(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("not supported")

    monkeypatch.setattr(Path, "symlink_to", refuse)
    replace_in(tmp_path / "model")
    assert contents(tmp_path / "model") == NEW


def test_where_a_link_to_a_folder_cannot_be_replaced_as_on_windows(tmp_path, monkeypatch):
    def replace(source, target, real=os.replace):
        if Path(target).is_dir():
            raise PermissionError(13, "Access is denied")
        real(source, target)

    monkeypatch.setattr(os, "replace", replace)
    replace_in(tmp_path / "model")
    assert contents(tmp_path / "model") == NEW
