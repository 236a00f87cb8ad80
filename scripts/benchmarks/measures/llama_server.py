"""`prisme serve --fast-int8`, with the controller, against `llama-server` on the bare backbone.

It needs `pip install gguf`, and `llama-server` on the PATH. No prompt is sent twice.
"""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil
import torch
from transformers import PreTrainedModel

from . import Figures, Options, pretrained, summary
from .llama_cpp import write_gguf
from .server import CLIENTS, Server, started
from .turns import take_turns

PROMPT_TOKENS = 40


def measure(options: Options) -> Figures:
    tokens, turns = options.size((16, 6), (2, 2))
    lm = pretrained.backbone(options)
    prompts = iter(pretrained.prose(2 * (1 + CLIENTS) * (1 + turns), PROMPT_TOKENS).tolist())

    def ask(server: Server, more: dict[str, bool], prompt: list[int]) -> None:
        body = {"prompt": prompt, "max_tokens": tokens, "temperature": 0} | more
        reply = json.loads(server.post("completions", body)[1])
        if reply.get("usage", {}).get("completion_tokens") != tokens:
            raise SystemExit(f"an answer failed, or ended early: {reply}")

    def together(server: Server, clients: int, **more: bool) -> None:
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(partial(ask, server, more), [next(prompts) for _ in range(clients)]))

    figures = {}
    with started(lm, 1, "--fast-int8") as ours, _llama_server(lm) as theirs:
        for clients, name in ((1, "one client"), (CLIENTS, "eight clients")):
            works = {
                "ours": partial(together, ours, clients),
                "theirs": partial(together, theirs, clients, ignore_eos=True),
            }
            own, other = take_turns(works, turns).values()
            label = f"requests a second for {name}"
            figures[f"{label}, over llama-server's"] = summary(other / own)
            figures[label] = summary(clients / own)
    return figures


@contextmanager
def _llama_server(lm: PreTrainedModel) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:
        write_gguf(lm, path := Path(scratch) / "backbone.gguf")
        flags = ["-m", path, "--host", "127.0.0.1", "--port", port, "--parallel", CLIENTS]
        flags += ["-c", 256 * CLIENTS, "-t", torch.get_num_threads(), "--log-disable"]
        with subprocess.Popen(["llama-server", *map(str, flags)]) as process:
            try:
                server = Server(psutil.Process(process.pid), port, [])
                while not _is_ready(server):
                    if process.poll() is not None:
                        raise SystemExit("llama-server did not start")
                    time.sleep(0.2)
                yield server
            finally:
                process.terminate()


def _is_ready(server: Server) -> bool:
    with suppress(ConnectionError):
        return server.post("completions", {"prompt": [1], "max_tokens": 1})[0] == 200
    return False
