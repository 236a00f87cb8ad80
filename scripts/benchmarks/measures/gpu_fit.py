"""A small `fit` on a random backbone of the 103M shape, which needs no download."""

import random
import tempfile
import time
from pathlib import Path
from string import ascii_lowercase

import prisme_hf
from prisme_hf.training.peak_memory import PeakMemory

from . import Figures, Options, summary
from .subjects import backbone_for, prose_tokenizer


def measure(options: Options) -> Figures:
    count, steps = options.size((1000, 200), (40, 2))
    draws = random.Random(0)
    names = (draws.sample(ascii_lowercase, 4) for _ in range(count))
    rows = [{"prompt": f"Of {a} {b} {c}, print {d}. Answer:", "answer": d} for a, b, c, d in names]
    with tempfile.TemporaryDirectory() as scratch:
        base = Path(scratch) / "base"
        backbone_for(options, vocab_size=len(prose_tokenizer())).save_pretrained(base)
        prose_tokenizer().save_pretrained(base)
        started = time.monotonic()
        with PeakMemory() as memory:
            result = prisme_hf.fit(base, rows, Path(scratch) / "out", steps=steps, max_new_tokens=2)
        seconds = time.monotonic() - started
    frozen = next(row for row in result.rows if row["system"] == "frozen")
    return {
        f"seconds for a fit of {count:,} rows and {steps} steps": summary([seconds]),
        "its peak MB": summary([memory.megabytes]),
        "held-out loss of the backbone": summary([frozen["loss"]]),
        "held-out loss of the adapter": summary([result.rows[-1]["loss"]]),
    }
