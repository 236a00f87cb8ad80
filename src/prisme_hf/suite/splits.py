"""The suite's splits, each fixed by (family, template, depth, seed) before sampling."""

from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Literal

from pydantic import Field

from ..schema import Section
from . import arith, bind, compose, excl, fsm, sched
from .problem import Problem

# A sampler takes (stream, template, depth, turn). The turn decides which candidate is right, so
# that no place in the text is favoured, not even by chance in a small split.
FAMILIES: dict[str, Callable[[Random, int, int, int], Problem]] = {
    "arith": arith.sample,
    "bind": bind.sample,
    "fsm": fsm.sample,
    "excl": excl.sample,
    "sched": sched.sample,
    "compose": compose.sample,
}
TRAINED_FAMILIES = tuple(family for family in FAMILIES if family != "compose")
REGIMES = ("iid", "template", "depth", "compose")
DEV_TEMPLATES: tuple[Literal[3], Literal[4]] = (3, 4)


class SuiteSpec(Section):
    """Sizes and seed streams. The defaults are suite v1."""

    train_items: int = Field(300_000, ge=1, le=5_000_000)
    calibration_items: int = Field(4_000, ge=1, le=100_000)
    regime_items: int = Field(2_000, ge=1, le=100_000)
    train_seed: int = 1
    dev_seed: int = 2
    calibration_seed: int = 3
    test_seed: int = 9
    # 5 to 8 are in no open split, so that a study can test wordings that nothing was developed on.
    test_templates: tuple[Literal[3, 4, 5, 6, 7, 8], ...] = Field(DEV_TEMPLATES, min_length=1)


@dataclass(frozen=True)
class Split:
    name: str
    seed: int
    items: int
    families: tuple[str, ...] = TRAINED_FAMILIES
    templates: tuple[int, ...] = (0, 1, 2)
    depths: tuple[int, ...] = (1, 2, 3, 4)

    @property
    def cells(self) -> list[tuple[str, int, int]]:
        """(family, template, depth), ordered so that any prefix of a split is evenly spread."""
        return [(f, t, d) for t in self.templates for d in self.depths for f in self.families]


def plan_splits(spec: SuiteSpec) -> list[Split]:
    """All splits, in the order in which they claim their texts."""
    splits = [
        Split("train", spec.train_seed, spec.train_items),
        Split("calibration", spec.calibration_seed, spec.calibration_items),
    ]
    tiers = [("dev", spec.dev_seed, DEV_TEMPLATES), ("test", spec.test_seed, spec.test_templates)]
    for tier, seed, templates in tiers:
        splits += [
            Split(f"{tier}_iid", seed, spec.regime_items),
            Split(f"{tier}_template", seed, spec.regime_items, templates=templates),
            Split(f"{tier}_depth", seed, spec.regime_items, depths=(5, 6)),
            Split(f"{tier}_compose", seed, spec.regime_items, families=("compose",)),
        ]
    return splits


SPLIT_NAMES = tuple(split.name for split in plan_splits(SuiteSpec()))


def is_test(split: str) -> bool:
    return split.startswith("test")
