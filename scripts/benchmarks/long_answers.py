"""Peak tensor memory of one training step: a 1,000-token answer, and a 150,000-token vocabulary."""

import tempfile
from pathlib import Path

import torch
from harness import begin, random_backbone, random_rows

from prisme_hf import PrismeForCausalLM
from prisme_hf.evaluation.latency import peak_bytes
from prisme_hf.methods.sizing import count_parameters
from prisme_hf.training.editing import GlanceObjective
from prisme_hf.training.language import LanguageObjective
from prisme_hf.training.lora import lora_of_size
from prisme_hf.training.recipe import Recipe
from prisme_hf.training.states import StateStore
from prisme_hf.training.stream import Stream, TrainingRows


def main(folder: Path) -> None:
    lm, rows = (
        random_backbone(vocab_size=150_000),
        random_rows(1, 50, 1000, 150_000),
    )
    stream, model = (
        Stream(TrainingRows(rows), Recipe(batch_size=1), [8], 0),
        PrismeForCausalLM.from_backbone(lm),
    )
    (part,), ids = stream[0].parts, torch.tensor(rows.ids[None]).long()
    editing = GlanceObjective(model, stream, [StateStore(lm, rows, folder, 0, model.editor.taps)])
    (ours,) = editing.draw(0).parts
    peaks = {"the glance, states recomputed": peak_bytes(lambda: editing(ours).backward(), model)}
    lora_of_size(lm, count_parameters(model.editor))
    chunked = LanguageObjective(lm, stream)
    peaks["LoRA with our chunked loss"] = peak_bytes(lambda: chunked(part).backward(), lm)
    peaks["LoRA with the model's own loss"] = peak_bytes(
        lambda: lm(ids, labels=ids).loss.backward(), lm
    )
    for name, peak in peaks.items():
        print(f"{name}: {peak / 1e6:,.0f} MB, weights included")


if __name__ == "__main__":
    begin()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
