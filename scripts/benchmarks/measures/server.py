"""`prisme serve` in a process of its own, with new adapters at the default size.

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
from transformers import PreTrainedModel

from prisme_hf import to_adapter
from prisme_hf.inference.loading import load_lm

from . import pretrained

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
def started(lm: PreTrainedModel, adapters: int, *flags: str) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        names = save_adapters(lm, Path(scratch), adapters)
        command = [sys.executable, "-m", "prisme_hf", "serve", *names, "--port", "0", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            try:
                if not (port := re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())):
                    raise SystemExit("the server did not start")
                yield Server(psutil.Process(process.pid), int(port[1]), names)
            finally:
                process.terminate()


def save_adapters(lm: PreTrainedModel, folder: Path, count: int) -> list[str]:
    """Copies of one, on a copy of the backbone."""
    lm.save_pretrained(base := folder / "backbone")
    pretrained.tokenizer().save_pretrained(base)
    system = pretrained.system_on(load_lm(base))
    names = [folder / f"task-{number}" for number in range(count)]
    for name in names:
        to_adapter(system.model).save_pretrained(name)
        system.prompting.save(name)
    return list(map(str, names))
