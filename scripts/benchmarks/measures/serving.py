"""The server's throughput, and one client's time. All answers have the same length."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from prisme_hf.data.examples import Example
from prisme_hf.scoring.loading import load_system
from prisme_hf.scoring.system import Dial, generate_greedily
from prisme_hf.tools.answer import answer

from . import Figures, Options, summary
from .server import CLIENTS, Server, started
from .turns import take_turns

DIAL = Dial("uniform", 2)
STORY = "Write a long story about a lighthouse keeper who finds {} bottles."


def measure(options: Options) -> Figures:
    tokens, turns = options.size((16, 17), (2, 1))
    with started(options.size(None, 2)) as server:
        first = server.adapters[0]
        system = load_system(first)
        prompt = STORY.format(0)
        ids = torch.tensor([system.encode(Example("", prompt, ""))], device=system.model.device)
        works = {
            "command": partial(answer, system, prompt, DIAL, tokens),
            "method": partial(
                generate_greedily, system.model, ids, DIAL, (), max_new_tokens=tokens
            ),
            "one": partial(_ask_together, server, tokens, [first]),
            "eight": partial(_ask_together, server, tokens, [first] * CLIENTS),
            "mixed": partial(_ask_together, server, tokens, server.adapters),
        }
        command, method, one, eight, mixed = take_turns(works, turns).values()
    return {
        "throughput of eight clients, over one's": summary(CLIENTS * one / eight, at_least=2.5),
        "throughput with eight adapters, over one's": summary(eight / mixed, at_least=0.85),
        "one client's time, over `prisme generate`'s": summary(one / command, at_most=1.1),
        "one client's time, over `model.generate`'s": summary(one / method, at_most=1.1),
        "one client's tokens a second": summary(tokens / one),
    }


def _ask_together(server: Server, tokens: int, models: Sequence[str]) -> None:
    def ask(client: int, model: str) -> None:
        messages = [{"role": "user", "content": STORY.format(client)}]
        body = {"model": model, "messages": messages, "budget": DIAL.budget, "max_tokens": tokens}
        usage = json.loads(server.post("chat/completions", body)[1])["usage"]
        if (usage["completion_tokens"], usage["actions"]) != (tokens, tokens * DIAL.budget):
            raise SystemExit(f"an answer ended early, or did not think: {usage}")

    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(ask, range(len(models)), models))
