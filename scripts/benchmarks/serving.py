"""`prisme serve` under load: throughput, one client's latency, and memory.

    python scripts/benchmarks/serving.py                # about two minutes on 2 cores
    python scripts/benchmarks/serving.py --soak 5000    # and memory over so many mixed requests

The adapters are new ones, at the default size, and the `uniform` router spends the whole budget on
every token. All answers have the same length. Clients use the standard library, since they share
the server's cores.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import psutil
import torch
from harness import begin, interleaved

from prisme_hf import PrismeForCausalLM, to_adapter
from prisme_hf.data.examples import Example
from prisme_hf.scoring.loading import load_lm, load_system
from prisme_hf.scoring.system import Dial, generate_greedily
from prisme_hf.tools.answer import answer

CLIENTS = 8
STORY = "Write a long story about a lighthouse keeper who finds {} bottles."


def save_adapters(model: str, folder: Path) -> list[str]:
    lm = load_lm(model)
    names = [str(folder / f"task-{number}") for number in range(CLIENTS)]
    for name in names:
        to_adapter(PrismeForCausalLM.from_backbone(lm)).save_pretrained(name)
    return names


@contextmanager
def server_of(adapters: Sequence[str]) -> Iterator[tuple[psutil.Process, int]]:
    command = [sys.executable, "-m", "prisme_hf", "serve", *adapters, "--port", "0"]
    command += ["--router", "uniform"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (port := re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())):
                raise SystemExit("the server did not start")
            yield psutil.Process(process.pid), int(port[1])
        finally:
            process.terminate()


def post(port: int, prompt: str, abandons: bool = False, **fields: Any) -> dict[str, Any]:
    with closing(HTTPConnection("127.0.0.1", port)) as link:
        body = {"messages": [{"role": "user", "content": prompt}], "stream": abandons} | fields
        link.request("POST", "/v1/chat/completions", json.dumps(body))
        reply = link.getresponse()
        return {} if abandons else json.load(reply)


def speeds(port: int, adapters: list[str], options: argparse.Namespace) -> dict[str, float]:
    system = load_system(adapters[0])
    dial = Dial("uniform", options.budget)

    def ask(client: int, model: str) -> None:
        reply = post(
            port, STORY.format(client), model=model, budget=dial.budget, max_tokens=options.tokens
        )
        if reply["usage"]["completion_tokens"] != options.tokens:
            raise SystemExit("an answer ended early, so the runs differ; lower --tokens")
        if reply["usage"]["actions"] != options.tokens * dial.budget:
            raise SystemExit("the editor declined to think, so its cost would be left out")

    def clients(models: Sequence[str]) -> None:
        with ThreadPoolExecutor(len(models)) as pool:
            list(pool.map(ask, range(len(models)), models))

    ids = torch.tensor(
        [system.encode(Example("", STORY.format(0), ""))], device=system.model.device
    )
    works = {
        "command": partial(answer, system, STORY.format(0), dial, options.tokens),
        "method": partial(
            generate_greedily, system.model, ids, dial, (), max_new_tokens=options.tokens
        ),
        "one": partial(clients, adapters[:1]),
        "eight": partial(clients, adapters[:1] * CLIENTS),
        "mixed": partial(clients, adapters),
    }
    seconds = interleaved(works, options.repeats)
    return {
        "one client's tokens a second": options.tokens / seconds["one"],
        "throughput of eight clients, over one's": CLIENTS * seconds["one"] / seconds["eight"],
        "throughput with eight adapters, over one adapter's": seconds["eight"] / seconds["mixed"],
        "one client's time, over `prisme generate`'s": seconds["one"] / seconds["command"],
        "one client's time, over `model.generate`'s": seconds["one"] / seconds["method"],
    }


def soak(server: psutil.Process, port: int, adapters: list[str], count: int) -> dict[str, float]:
    """A twentieth of the requests are bad, and as many are abandoned."""

    def ask(number: int) -> None:
        rng = random.Random(number)
        fields = {"model": rng.choice(adapters), "budget": rng.randrange(3)}
        fields |= {"max_tokens": rng.randint(1, 4), "temperature": rng.choice([0, 1])}
        is_bad = number % 20 == 0
        fields |= {"budget": 99} if is_bad else {}
        reply = post(port, "Go on. " * rng.randint(1, 6), abandons=number % 20 == 1, **fields)
        if ("error" in reply) != is_bad:
            raise SystemExit(f"request {number} got {reply}")

    megabytes = {}
    fifth = max(1, count // 5)
    with ThreadPoolExecutor(CLIENTS) as pool:
        for start in range(0, count, fifth):
            list(pool.map(ask, range(start, start + fifth)))
            megabytes[f"MB after {start + fifth:,} requests"] = server.memory_info().rss / 1e6
    return megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--budget", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=32, help="of each answer")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--soak", type=int, default=0, metavar="REQUESTS")
    parser.add_argument("--json", type=Path, help="write the figures here too")
    options = parser.parse_args()
    begin()
    with tempfile.TemporaryDirectory() as scratch:
        adapters = save_adapters(options.model, Path(scratch))
        with server_of(adapters) as (server, port):
            figures = speeds(port, adapters, options) | soak(server, port, adapters, options.soak)
    for name, value in figures.items():
        print(f"{name}: {value:.2f}")
    if options.json:
        options.json.write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
