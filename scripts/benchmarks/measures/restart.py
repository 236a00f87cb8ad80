"""The fast path in a second process, which finds on disk the graphs that the first compiled."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import Figures, Options, summary
from .subjects import backbone_for, texts, with_editor

# The prompt gives one token, so the second is the first that the compiled step decodes.
PROGRAM = """
import sys, time, warnings
import torch
from prisme_hf import PrismeForCausalLM

warnings.filterwarnings("error", "no fast path")
model = PrismeForCausalLM.from_pretrained(sys.argv[1])
print(time.time())
prompt = torch.tensor([list(map(int, sys.argv[2:]))])
model.set_fast_path().generate(prompt, min_new_tokens=2, max_new_tokens=2)
print(time.time())
"""


def measure(options: Options) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        with_editor(backbone_for(options)).save_pretrained(folder)
        _, *later = (_run(Path(folder)) for _ in range(1 + options.size(3, 1)))
    whole, after_loading = zip(*later, strict=True)
    return {
        "seconds from a second process's start to a compiled token": summary(whole, at_most=10),
        "of those, after the imports and the loading": summary(after_loading),
    }


def _run(model: Path) -> tuple[float, float]:
    command = [sys.executable, "-c", PROGRAM, model, *map(str, texts(1, 40)[0].tolist())]
    started = time.time()
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    loaded, decoded = map(float, printed.split())
    return decoded - started, decoded - loaded
