"""A fit on top of a LoRA that it trains first."""

import pytest
import torch
from support import EDITOR, copy_task, write_jsonl

from prisme_hf import fit
from prisme_hf.errors import PrismeError
from prisme_hf.fitting import run as fitting
from prisme_hf.inference.loading import load_model, load_system, read_lm
from prisme_hf.runs.folder import Run


def test_the_editor_learns_on_the_merged_lora_and_a_stopped_fit_goes_on(
    base, prisme, monkeypatch, tmp_path
):
    data, out = write_jsonl(tmp_path / "rows.jsonl", copy_task(20)), tmp_path / "out"
    with monkeypatch.context() as stopped, pytest.raises(ZeroDivisionError):
        stopped.setattr(fitting, "_planned", lambda *_: 1 / 0)
        fit(base, data, out, on_lora=True, steps=2, seed=7, **EDITOR)
    result = fit(None, data, out)

    run, first = Run.open(out), Run.open(out / "first-lora")
    assert (run.config.seeds, run.config.adapter_training.steps) == ((7,), 2)
    assert {row["system"] for row in result.rows} == {"frozen", "prisme"}
    assert run.task.examples == first.task.examples
    lora = load_model(str(out / "first-lora/seed-7/lora-tuned"), "float32", always_merges=True)
    ids = torch.tensor([[5, 6, 7]])
    logits = load_system(result.adapter).model(ids, budget=0).logits
    torch.testing.assert_close(logits, lora(ids).logits)
    assert not torch.allclose(logits, read_lm(base)(ids).logits)

    prisme("fit", "--model", base, "--data", data, "--out", out, "--on-lora")
    assert fit(base, data, out).rows == result.rows
    (out / "first-lora/config.yaml").unlink()
    with pytest.raises(PrismeError, match="not on a LoRA"):
        fit(base, data, out, on_lora=True)


def test_a_time_limit_that_the_lora_would_break_is_refused(base, tmp_path):
    with pytest.raises(PrismeError, match="--max-minutes"):
        fit(base, copy_task(20), tmp_path / "out", on_lora=True, max_minutes=1)
    assert not (tmp_path / "out").exists()
