"""A forward pass in which every token thinks, as in lm-eval and `Trainer`, at the 103M shape."""

from functools import partial

import torch
from harness import begin, interleaved, random_backbone

from prisme_hf import PrismeForCausalLM

LENGTHS = (128, 1024)
BUDGET = 4


@torch.no_grad()
def main() -> None:
    backbone = random_backbone("pilot-103m", f"backbone.context={max(LENGTHS)}")
    model = PrismeForCausalLM.from_backbone(backbone).eval()
    for length in LENGTHS:
        ids = torch.randint(backbone.config.vocab_size, (1, length))
        for state, bias in (("open", 0), ("shut", -1000)):
            model.editor.relevance.bias.fill_(bias)
            works = {str(n): partial(model, ids, budget=n, use_cache=False) for n in (0, BUDGET)}
            bare, thinking = interleaved(works, 1).values()
            print(f"{length} tokens, gate {state}: {thinking / bare:.2f} of budget 0's time")


if __name__ == "__main__":
    begin()
    main()
