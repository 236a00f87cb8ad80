"""The server's memory over many mixed requests. Nothing is timed, so the machine may be busy.

What could leak is in the server, the engine and the editors, which are all whole. The backbone is
cut to two layers, since its others only repeat the same code.
"""

import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from . import Figures, Options, pretrained, summary
from .server import CLIENTS, Server, started

LAYERS = 2
PARTS = 5  # memory is read after each
WORDS = ("the", "keeper", "finds", "twelve", "bottles", "by", "his", "lighthouse")
MISTAKES = ({"budget": 99}, {"tools": [{"type": "function"}]}, {"logit_bias": {"999999": 1}})


def measure(options: Options) -> Figures:
    count = options.size(5000, 100)
    part = count // PARTS
    megabytes = {}
    lm = pretrained.backbone(options, LAYERS)
    flags = ["--router", "uniform", "--prefix-cache-mb", "16"]  # a cache that is soon full
    with started(lm, CLIENTS, *flags) as server, ThreadPoolExecutor(CLIENTS) as pool:
        for end in range(part, count + 1, part):
            list(pool.map(partial(_ask, server), range(end - part, end)))
            megabytes[end] = server.process.memory_info().rss / 1e6
    growth = summary([megabytes[count] / megabytes[part]])
    return {f"memory after {count:,} requests, over that after {part:,}": growth} | {
        f"MB after {end:,}": summary([round(size)]) for end, size in megabytes.items()
    }


def _ask(server: Server, number: int) -> None:
    """A twentieth of the requests are bad, and as many are abandoned."""
    rng = random.Random(number)
    is_bad = number % 20 == 0
    leaves = number % 20 == 1
    route, body = _request(rng, limit=200 if leaves else rng.randint(1, 3))
    body |= {"model": rng.choice(server.adapters), "budget": rng.randrange(3)}
    body |= {"temperature": rng.choice([0, 0, 0, 1]), "stream": leaves or rng.random() < 0.5}
    status, reply = server.post(route, body | (rng.choice(MISTAKES) if is_bad else {}), leaves)
    if status != (400 if is_bad else 200) or b'"server_error"' in reply:
        raise SystemExit(f"request {number} got {status}: {reply!r}")


def _request(rng: random.Random, limit: int) -> tuple[str, dict[str, Any]]:
    text = " ".join(rng.choices(WORDS, k=rng.randint(1, 12)))
    messages = [{"role": "system", "content": "Go on."}, {"role": "user", "content": text}]
    choices = {"max_tokens": limit, "n": rng.choice([1, 1, 1, 2])}
    return rng.choice(
        [
            ("chat/completions", {"messages": messages, "stop": "."} | choices),
            ("completions", {"prompt": text, "logprobs": rng.choice([None, 2])} | choices),
            ("responses", {"input": messages, "max_output_tokens": limit}),
        ]
    )
