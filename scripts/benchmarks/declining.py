"""What a token costs where the gate is shut, as on ordinary text, at the 103M shape."""

import torch
from harness import begin, random_backbone

from prisme_hf import PrismeForCausalLM
from prisme_hf.scoring.latency import Contender, time_decoding
from prisme_hf.scoring.system import NO_DIAL, Dial
from prisme_hf.systems.registry import BACKBONE, SUBJECT
from prisme_hf.tools.bench import on_fast_path

PROMPT, PROMPTS, TOKENS = 40, 40, 6


@torch.no_grad()
def main() -> None:
    backbone = random_backbone()
    model = PrismeForCausalLM.from_backbone(backbone)
    model.editor.relevance.bias.fill_(-1000)
    stock = [
        Contender(BACKBONE, NO_DIAL, "stock", backbone),
        Contender(SUBJECT, Dial("value", 8), "stock", model),
    ]
    prompts = torch.randint(backbone.config.vocab_size, (PROMPTS, PROMPT)).tolist()
    for row in time_decoding(stock + on_fast_path(stock), prompts, TOKENS)[1::2]:
        print("{path}: {ratio:.2f} [{ratio_low:.2f}, {ratio_high:.2f}]".format(**row))


if __name__ == "__main__":
    begin()
    main()
