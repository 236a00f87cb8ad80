"""The least that thinking can cost at batch 1: reading its weights, with no other work at all.

Each group of weights is one block of memory, which all cores sum, in the order of decoding.
"""

from functools import partial

import torch
from harness import begin, interleaved, random_backbone
from torch import Tensor, nn

from prisme_hf import PrismeForCausalLM

ROUNDS = 100
ONCE_A_TOKEN = ("reader", "relevance", "write")
IN_EACH_ACTION = (
    "read_total",
    "read_slots",
    "query",
    "match",
    "gate",
    "mix_values",
    "feed_forward",
)


def block(*modules: nn.Module) -> Tensor:
    return torch.cat([weight.flatten() for module in modules for weight in module.parameters()])


def read(blocks: list[Tensor]) -> None:
    for weights in blocks:
        weights.sum()


@torch.no_grad()
def main() -> None:
    model = PrismeForCausalLM.from_backbone(random_backbone())
    backbone, decision = block(model.backbone), block(model.editor.controller)
    token, action = (
        block(*map(model.editor.get_submodule, names)) for names in (ONCE_A_TOKEN, IN_EACH_ACTION)
    )
    parts = {"backbone": backbone, "token": token, "action": action, "decision": decision}
    print(", ".join(f"{name} {weights.nbytes / 1e6:.1f} MB" for name, weights in parts.items()))
    readings = {
        "budget 8": [token, *[action] * 8],
        "value, two actions": [token, decision, action, decision, action, decision],
    }
    for name, blocks in readings.items():
        works = {"backbone": partial(read, [backbone]), name: partial(read, blocks)}
        bare, extra = (1000 * seconds for seconds in interleaved(works, ROUNDS).values())
        print(f"{name}: {extra:.2f} ms after the backbone's {bare:.1f}: {1 + extra / bare:.3f}")


if __name__ == "__main__":
    begin()
    main()
