"""Questions over several Wikipedia paragraphs, as `hotpot` and `twowiki` ask them."""

from random import Random
from typing import NamedTuple

from .splits import Row, Splits, disjoint, one_line, permuted

FEW_DISTRACTORS = 2


class Question(NamedTuple):
    text: str
    answer: str
    kind: str
    evidence: list[str]  # the paragraphs that the answer needs
    distractors: list[str]
    is_ranked: bool = False  # whether the distractors come best first, or are to be drawn

    def row(self, most_distractors: int | None = None) -> Row:
        rng = Random(self.text)
        distractors = self.distractors if self.is_ranked else permuted(self.distractors, rng)
        paragraphs = self.evidence + distractors[:most_distractors]
        rng.shuffle(paragraphs)
        prompt = "\n".join([*paragraphs, f"Question: {self.text}", "Answer:"])
        return Row(prompt, self.answer, hops=len(self.evidence), kind=self.kind)


def titled(title: str, text: str) -> str:
    return one_line(f"{title}: {text}")


def question_splits(train: list[Question], dev: list[Question], test: list[Question]) -> Splits:
    """A `_long` split asks the same questions among all their distractors."""
    splits = {
        "test": [question.row(FEW_DISTRACTORS) for question in test],
        "dev": [question.row(FEW_DISTRACTORS) for question in dev],
        "train": [question.row(FEW_DISTRACTORS) for question in train],
        "test_long": [question.row() for question in test],
        "dev_long": [question.row() for question in dev],
    }
    return disjoint(splits, permuted)
