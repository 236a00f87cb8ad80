"""What a token costs where the gate is shut, as on ordinary text, at the 103M shape."""

import copy

import torch
from harness import begin, random_backbone

from prisme_hf import PrismeForCausalLM
from prisme_hf.model.fast import fast_backbone
from prisme_hf.scoring.latency import Contender, time_decoding
from prisme_hf.scoring.system import NO_DIAL, Dial

PROMPT, PROMPTS, TOKENS = 40, 40, 6


@torch.no_grad()
def main() -> None:
    backbone = random_backbone()
    model = PrismeForCausalLM.from_backbone(backbone)
    model.editor.relevance.bias.fill_(-1000)
    dial = Dial("value", 8)
    contenders = [
        Contender("frozen", NO_DIAL, "stock", backbone),
        Contender("prisme", dial, "stock", model),
        Contender("frozen", NO_DIAL, "fast", fast_backbone(backbone)),
        Contender("prisme", dial, "fast", copy.copy(model).set_fast_path()),
    ]
    prompts = torch.randint(backbone.config.vocab_size, (PROMPTS, PROMPT)).tolist()
    for row in time_decoding(contenders, prompts, TOKENS)[1::2]:
        print("{path}: {ratio:.2f} [{ratio_low:.2f}, {ratio_high:.2f}]".format(**row))


if __name__ == "__main__":
    begin()
    main()
