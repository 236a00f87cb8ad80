"""`prisme serve` in a process of its own, with eight new adapters at the default size.

Clients use the standard library, since they share the server's cores.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from prisme_hf import PrismeForCausalLM, to_adapter
from prisme_hf.scoring.loading import load_lm, load_tokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = 8


class Server(NamedTuple):
    process: psutil.Process
    port: int
    adapters: list[str]

    def post(self, route: str, body: dict[str, Any], leaves: bool = False) -> tuple[int, bytes]:
        """The status and the reply. A client that `leaves` reads only the status."""
        with closing(HTTPConnection("127.0.0.1", self.port)) as link:
            link.request("POST", f"/v1/{route}", json.dumps(body))
            with link.getresponse() as reply:
                return reply.status, b"" if leaves else reply.read()


@contextmanager
def started(layers: int | None = None) -> Iterator[Server]:
    """On the whole backbone, or on only its first `layers`."""
    with tempfile.TemporaryDirectory() as scratch:
        adapters = _save_adapters(Path(scratch), layers)
        command = [sys.executable, "-m", "prisme_hf", "serve", *adapters, "--port", "0"]
        command += ["--router", "uniform"]  # which spends the whole budget on every token
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                if not (port := re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())):
                    raise SystemExit("the server did not start")
                yield Server(psutil.Process(process.pid), int(port[1]), adapters)
            finally:
                process.terminate()


def _save_adapters(folder: Path, layers: int | None) -> list[str]:
    lm = load_lm(MODEL)
    if layers:
        lm.config.num_hidden_layers = layers
        del lm.model.layers[layers:]
        lm.save_pretrained(folder / "backbone")
        load_tokenizer(MODEL).save_pretrained(folder / "backbone")
        lm = load_lm(folder / "backbone")
    names = [str(folder / f"task-{number}") for number in range(CLIENTS)]
    for name in names:
        to_adapter(PrismeForCausalLM.from_backbone(lm)).save_pretrained(name)
    return names
