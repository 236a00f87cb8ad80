"""Eight adapters in one batch, a row each, against eight LoRAs and the bare backbone.

The weights are random, at the 103M shape. Each row has 40 tokens of prompt, and generates 16.
"""

from functools import partial

import torch
from harness import begin, interleaved, random_backbone
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model

from prisme_hf import PrismeAdapterConfig

NAMES = [f"task-{number}" for number in range(8)]


def with_adapters(kind: partial[PeftConfig]) -> PeftModel:
    model = get_peft_model(random_backbone(), kind(), NAMES[0])
    for name in NAMES[1:]:
        model.add_adapter(name, kind())
    return model.eval()


def main() -> None:
    ids = torch.randint(1, 1000, (len(NAMES), 40))
    options = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    options |= {"min_new_tokens": 16, "max_new_tokens": 16}
    lora = partial(LoraConfig, task_type="CAUSAL_LM", r=8, target_modules="all-linear")
    loras, editors = (
        partial(with_adapters(kind).generate, adapter_names=NAMES, **options)
        for kind in (lora, partial(PrismeAdapterConfig))
    )
    works = {"bare": partial(random_backbone().generate, **options), "8 LoRAs": loras}
    works |= {f"8 editors, budget {n}": partial(editors, budget=n) for n in (1, 2, 4)}
    seconds = interleaved(works, 5)
    for name, taken in seconds.items():
        print(f"{name}: {taken:.2f} s, {taken / seconds['bare']:.2f} of the bare backbone's")


if __name__ == "__main__":
    begin()
    main()
