"""The share of 200 unrelated requests whose first 8 tokens each adapter leaves as they were.

python scripts/benchmarks/unrelated_requests.py my-adapter my-adapter/lora
"""

import argparse
from dataclasses import replace

from prisme_hf.evaluation.unrelated import REQUESTS, answer_unrelated, count_unchanged
from prisme_hf.inference.loading import base_of, is_adapter, load_lm, load_system, resolve_name


def unchanged_by(adapter: str) -> int:
    system = load_system(adapter)
    if system.thinks:
        own, backbones = answer_unrelated([system, replace(system, model=system.backbone)])
    else:
        (own,) = answer_unrelated([system])
        system = replace(system, model=load_lm(base_of(adapter), system.prompting.dtype))
        (backbones,) = answer_unrelated([system])
    return count_unchanged(own, backbones)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("adapters", nargs="+", metavar="ADAPTER", help="PRISME's, or a LoRA")
    adapters = parser.parse_args().adapters
    for adapter in adapters:
        if not is_adapter(resolve_name(adapter)):
            parser.error(f"{adapter} is not an adapter")
    print("| adapter | unchanged | share |\n| --- | ---: | ---: |")
    for adapter in adapters:
        count = unchanged_by(resolve_name(adapter))
        print(f"| {adapter} | {count} of {REQUESTS} | {100 * count / REQUESTS:.1f} % |", flush=True)


if __name__ == "__main__":
    main()
