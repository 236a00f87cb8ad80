"""A file of texts and labels, from `fit` to its report, a calibration and further training."""

import csv
import json
import random
import shutil
from collections import Counter
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support import EDITOR, read_jsonl, save_base, small_tokenizer, tiny_lm, write_jsonl

import prisme_hf
from prisme_hf.data.prompting import Prompting
from prisme_hf.tasks.metrics import macro_f1
from prisme_hf.training.probe import fit_probe
from prisme_hf.training.states import StateStore

CHAT = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
LETTERS = {"<b>": "bcd", "mid": "jkm", "end": "wxy"}
OPTIONS = {"prompt_column": "Title", "answer_column": "Kind", "chat": False, "dtype": "bfloat16"}
OPTIONS |= {"steps": 2, "batch_size": 64, **EDITOR}


def rows_of(count, seed=0, kinds=tuple(LETTERS)):
    rng = random.Random(seed)
    chosen = rng.choices(kinds, k=count)
    return [
        {"Title": " ".join(rng.choices(LETTERS[k], k=6)), "text": "x", "Kind": k, "Year": 9 + n % 2}
        for n, k in enumerate(chosen)
    ]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """Do not change it."""
    folder = tmp_path_factory.mktemp("labelled")
    with (folder / "rows.csv").open("w", newline="") as file:
        rows = rows_of(120)
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    base = save_base(folder / "base", chat_template=CHAT)
    arguments = (base, folder / "rows.csv")
    return arguments, prisme_hf.fit(*arguments, folder / "out", group_by="year", **OPTIONS)


@pytest.fixture
def out(fitted, tmp_path):
    return shutil.copytree(fitted[1].folder, tmp_path / "out")


def test_the_probe_is_a_rival_and_every_row_has_a_macro_f1(fitted):
    result = fitted[1]
    assert [row["system"] for row in result.rows[:3]] == ["frozen", "linear-probe", "prisme"]
    assert result.rows[1]["exact_match"] == 1
    lines = read_jsonl(result.folder / "predictions.jsonl")
    for row in result.rows:
        own = [
            n for n in lines if all(n[key] == row[key] for key in ("system", "router", "budget"))
        ]
        pairs = ([line[key] for line in own] for key in ("prediction", "answer"))
        assert row["macro_f1"] == pytest.approx(macro_f1(*pairs))


def test_the_probe_reads_the_editors_states_and_stores_none(fitted, out):
    (out / "predictions/held_out/linear-probe.seed-0.jsonl").unlink()
    with mock.patch.object(StateStore, "_write", side_effect=AssertionError):
        assert prisme_hf.fit(*fitted[0], out, **OPTIONS).rows == fitted[1].rows


def test_eval_needs_no_flag_again_and_gives_a_macro_f1(fitted, prisme):
    (_, data), result = fitted
    said = prisme("eval", result.folder, "--eval-data", data, "--items", 6, "--budget", 1).out
    assert "Scores on eval_data (6 items)" in said and "macro-F1" in said


def test_the_probe_holds_back_where_the_labels_are_noise():
    torch.manual_seed(0)
    features = torch.randn(400, 30)

    def confidence(labels):
        probe = fit_probe(features[:200], labels[:200], (features[200:], labels[200:]), 2)
        return probe(features[200:]).softmax(-1).amax(-1).mean()

    assert (
        confidence(torch.randint(2, (400,))) < 0.6 < 0.9 < confidence((features[:, 0] > 0).long())
    )


def test_a_fit_that_only_gives_the_commonest_label_is_told_so(out, prisme):
    assert "always answering" not in prisme("report", out).out
    path = out / "predictions/held_out/prisme.seed-1.jsonl"
    lines = read_jsonl(path)
    ((label, count),) = Counter(line["answer"] for line in lines).most_common(1)
    guess = {"text": label, "prediction": label}
    write_jsonl(path, [line | guess | {"correct": line["answer"] == label} for line in lines])
    said = prisme("report", out).out
    assert f"always answering {label!r}, which scores {100 * count / len(lines):.1f} %" in said


def test_the_report_leads_with_plain_lines_and_groups_by_a_column(fitted, out, prisme):
    path = out / "predictions/held_out/prisme.seed-1.jsonl"
    *lines, last = read_jsonl(path)
    wrong = next(kind for kind in sorted(LETTERS) if kind != last["answer"])
    write_jsonl(path, [*lines, last | {"text": wrong, "prediction": wrong, "correct": False}])
    said = prisme("report", out, "--group-by", "YEAR").out
    after = 100 * json.loads((out / "results.json").read_text())["rows"][-1]["exact_match"]
    assert f"% before, {after:.1f} % after" in said.splitlines()[0]
    for start in ("Macro-F1", "Commonest confusion", "Thinking", "linear-probe", "Cost"):
        assert f"\n{start}" in said
    assert not any(word in said for word in ("router", "kappa", "stage", "dial"))
    groups = [line.split() for line in said.splitlines() if line.split()[:1] in (["9"], ["10"])]
    assert [(group[0], group[3]) for group in groups] == [("9", "100.0"), ("10", "100.0")]
    assert sum(int(group[1]) for group in groups) == fitted[1].rows[0]["items"]
    page = (out / "report.html").read_text()
    assert "Wrong answers" in page and "&lt;b&gt;" in page and "<b>" not in page
    prisme("report", out, "--group-by", "month", refused="choose from: title, text, kind, year")


def test_training_further_needs_no_flag_again(fitted, prisme, tmp_path):
    data = write_jsonl(tmp_path / "more.jsonl", rows_of(20, 1, kinds=["mid"]))
    earlier = fitted[1].folder
    prisme("fit", "--init-from", earlier, "--data", data, "--out", tmp_path / "out", "--steps", 1)
    saved = Prompting.load(tmp_path / "out/prompting.json")
    assert (saved.chat, saved.dtype, saved.prompt_column) == (False, "bfloat16", "title")
    assert (saved.separator, saved.labels) == ("\nAnswer:", (" <b>", " end", " mid"))


def test_a_calibration_reads_the_saved_columns_and_outlasts_a_second_fit(fitted, out, prisme):
    def adapter():
        return [path.read_bytes() for path in sorted(out.glob("adapter_*"))]

    before = adapter()
    bare = write_jsonl(out.parent / "bare.jsonl", [{"text": "a", "queue": "b"}])
    prisme("calibrate", out, "--data", bare, refused="--answer-column")
    data = write_jsonl(out.parent / "more.jsonl", rows_of(20, 1))
    prisme("calibrate", out, "--data", data, "--steps", 2)
    calibrated = adapter()
    (left := out / "work/.a.partial").touch()
    prisme_hf.fit(*fitted[0], out, **OPTIONS)
    assert before != calibrated == adapter() and not left.exists()
    assert [path.read_bytes() for path in sorted(out.glob("adapter/adapter_*"))] == calibrated


def test_calibrating_a_checkpoint_rewrites_only_the_editor(prisme, tmp_path):
    tokenizer = small_tokenizer()
    lm = tiny_lm(vocab_size=len(tokenizer)).bfloat16()
    model = prisme_hf.PrismeForCausalLM.from_backbone(lm, **EDITOR)
    model.save_pretrained(folder := tmp_path / "model", max_shard_size="40kB")
    tokenizer.save_pretrained(folder)

    def stored():
        files = folder.glob("*.safetensors")
        return {name: t.clone() for file in files for name, t in load_file(file).items()}

    before = stored()
    data = write_jsonl(tmp_path / "rows.jsonl", rows_of(20))
    columns = ["--prompt-column", "title", "--answer-column", "kind"]
    prisme("calibrate", folder, "--data", data, "--steps", 2, *columns)
    after = stored()
    assert {n: t.dtype for n, t in after.items()} == {n: t.dtype for n, t in before.items()}
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all(name.startswith("editor.") for name in changed)
    assert json.loads((folder / "config.json").read_text())["router"] == "value"


def test_the_version(prisme):
    assert prisme("--version").out.startswith("prisme-hf 0.")
