"""What a token costs at the 103M shape, after a short text and after one that fills the window."""

import argparse

import torch
from harness import begin, random_backbone

from prisme_hf.config.loading import load_config
from prisme_hf.scoring.latency import Contender, time_decoding
from prisme_hf.scoring.system import NO_DIAL, Dial
from prisme_hf.systems.registry import BACKBONE, SUBJECT, spec_of

LENGTHS = (40, 256)
TOKENS = 6


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=10)
    count = parser.parse_args().prompts
    begin()
    backbone = random_backbone()
    config = load_config("pilot-103m")
    model, shut = (spec_of(SUBJECT).for_timing(config, backbone) for _ in range(2))
    shut.editor.relevance.bias.fill_(-1000)
    rows = {
        "the backbone": Contender(BACKBONE, NO_DIAL, "stock", backbone),
        "a shut gate": Contender(SUBJECT, Dial("value", 8), "stock", shut),
        "the controller, two actions": Contender(SUBJECT, Dial("value", 8), "stock", model),
        **{
            f"budget {n}": Contender(SUBJECT, Dial("uniform", n), "stock", model) for n in (1, 4, 8)
        },
    }
    for length in LENGTHS:
        prompts = torch.randint(backbone.config.vocab_size, (count, length)).tolist()
        timed = time_decoding(list(rows.values()), prompts, TOKENS)
        for name, row in zip(rows, timed, strict=True):
            ratio = "{ratio:.2f} [{ratio_low:.2f}, {ratio_high:.2f}]".format(**row)
            print(f"{length} tokens, {name}: {ratio}", flush=True)


if __name__ == "__main__":
    main()
