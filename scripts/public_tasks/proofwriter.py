"""ProofWriter's theories (Tafjord et al. 2021), with our questions, even over depths 0 to 5."""

from collections import defaultdict
from collections.abc import Iterable
from random import Random

from .rule_questions import draw_pairs
from .rules import parse_theory
from .sources import Repository, Sources
from .splits import Row, Splits, disjoint, permuted

LOGIC_LM = Repository("teacherpeterpan/Logic-LLM", "d29f1e5e7203e8826cb9c41ba3003e43dc0b9d34")
DEPTHS = range(6)
PAIRS_PER_DEPTH = {"test": 50, "dev": 25, "train": 1000}  # at most


def build(sources: Sources) -> Splits:
    """A theory serves only the first split that has it."""
    splits = {}
    used: set[str] = set()
    for split, pairs_per_depth in PAIRS_PER_DEPTH.items():
        records = sources.json(LOGIC_LM, f"data/ProofWriter/{split}.json")
        theories = dict.fromkeys(item["context"] for item in records if item["context"] not in used)
        used.update(theories)
        splits[split] = question_rows(theories, pairs_per_depth)
    return disjoint(splits, permuted)


def question_rows(theories: Iterable[str], pairs_per_depth: int) -> list[Row]:
    by_depth = defaultdict(list)
    for theory in theories:
        for depth, pair in draw_pairs(parse_theory(theory), Random(theory)).items():
            by_depth[depth] += pair.rows(theory)
    return [row for depth in DEPTHS for row in by_depth[depth][: 2 * pairs_per_depth]]
