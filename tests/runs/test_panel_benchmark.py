"""The panel's benchmark, on a tiny model."""

from functools import partial
from importlib import import_module

from support import EDITOR, ROOT, copy_task, write_jsonl

from prisme_hf import fit
from prisme_hf.data.burying import PROSE_TOKENS
from prisme_hf.runs.folder import Run
from prisme_hf.storage import read_json


def test_a_rival_trains_apart_on_the_fits_rows_and_is_kept(base, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    panel = import_module("task_panel")
    monkeypatch.setattr(panel, "fit", partial(fit, steps=2, batch_size=4, **EDITOR))
    monkeypatch.setattr(panel, "harms", lambda *_: {})
    (tmp_path / "tasks/copy").mkdir(parents=True)
    write_jsonl(tmp_path / "tasks/copy/train.jsonl", copy_task(30))
    write_jsonl(tmp_path / "tasks/copy/dev.jsonl", copy_task(5, seed=1))

    def systems(options):
        folders = f"{tmp_path / 'tasks'} --out {tmp_path} --results {tmp_path} --model {base}"
        monkeypatch.setattr("sys.argv", f"panel {folders} --rivals lora-tuned {options}".split())
        panel.main()
        return read_json(tmp_path / "copy.json")["systems"]

    alone = systems("--seeds 0 --lora-core-hours 1e-9")
    both = systems("--seeds 2")
    assert list(alone) == ["lora-tuned"] and both["lora-tuned"] == alone["lora-tuned"]
    assert alone["lora-tuned"][0]["stages"]["B"]["still_improving"]
    assert [record["seed"] for record in both["prisme"]] == [1, 2]
    ours, theirs = (Run.open(tmp_path / name).inputs.examples for name in ("copy", "rivals/copy"))
    assert all(ours[part] == theirs[part] for part in ("all-training", "validation"))


def test_test_splits_are_read_only_when_asked_for(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    for name in ("train.jsonl.gz", "dev.jsonl", "deeper.jsonl", "test.jsonl", "test_deeper.jsonl"):
        (tmp_path / name).touch()
    files_of = import_module("task_panel").files_of
    assert set(files_of(tmp_path, test=False)) == {"train", "dev", "deeper"}
    assert set(files_of(tmp_path, test=True)) == {"train", "test", "test_deeper"}


def test_a_lora_can_have_the_marks_drills_and_their_prose(base, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "scripts/benchmarks")
    (task := tmp_path / "tasks/copy").mkdir(parents=True)
    write_jsonl(task / "train.jsonl", copy_task(40))
    write_jsonl(task / "dev.jsonl", copy_task(4, seed=1))

    def stages(name, given=""):
        out = tmp_path / name
        folders = f"{task.parent} --out {out} --results {out} --model {base}"
        options = f"--seeds 0 --rivals lora-tuned --lora-core-hours 1e-9 {given}"
        monkeypatch.setattr("sys.argv", f"panel {folders} {options}".split())
        import_module("task_panel").main()
        return read_json(out / "copy.json")["systems"]["lora-tuned"][0]["stages"]

    plain, drilled = stages("plain"), stages("drilled", "--lora-drills 5")
    assert "drills" not in plain and drilled["drills"]["steps"] == 5
    assert drilled["B"]["trials"] != plain["B"]["trials"]
    buried = stages("buried", "--lora-buries")["B"]
    half_of_the_rows = buried["examples"] // 2
    assert buried["tokens"] > plain["B"]["tokens"] + 0.8 * PROSE_TOKENS * half_of_the_rows
